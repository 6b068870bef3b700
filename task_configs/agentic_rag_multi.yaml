# 2, 4, 8 or 16 synthetic questions at once, as in MEM1, in a context that cannot hold all their searches.
task: agentic_rag_multi
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini
version: 2

env:
  objectives: [2, 4, 8, 16]
  hops: [1, 2]
  top_k: 5
  validation_size: 128
  train_size: 2048
  teacher: reader

show_room: true
max_turns: 64
max_context_tokens: 1792
