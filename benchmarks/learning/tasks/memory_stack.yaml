# Joined questions of one hop, sized for a tiny model. Four fit in the context as they are, and eight do not.
task: memory_stack
extends: agentic_rag_mini
prompt: short
memory: stack
env:
  objectives: [2, 3, 4, 4]
  hops: [1]
  distractors: 2
  dead_end_rate: 0
  names: 128
  top_k: 2
  teacher: reader
  train_size: 4096
max_turns: 16
max_tokens: 40
max_context_tokens: 256
