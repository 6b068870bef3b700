# 1, 2 or 4 one-hop questions at once, with no dead ends: the first rung of the memory benchmark, for small models.
task: memory_easy_full
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_multi
version: 1

env:
  objectives: [1, 2, 4]
  hops: [1]
  dead_end_rate: 0
  validation_size: 48

memory: full
max_turns: 16
max_tokens: 96
max_context_tokens: 936
