task: agentic_rag_mini
class: !function ragen_tasks.harness.MultiTurnTask
format_version: 1
version: 3
kind: agentic_rag

env:
  hops: [1, 2, 3, 4]
  distractors: 4
  dead_end_rate: 0.25

max_turns: 10
max_tokens: 256
max_context_tokens: 4096

rollouts: 1
temperature: 0
