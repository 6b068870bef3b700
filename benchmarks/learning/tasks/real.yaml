# Real questions, sized for a model of 135M parameters on a CPU. The stage real/splits writes the files.
task: real
extends: agentic_rag_mini
prompt: short
memory: full
env:
  questions: ../real/splits/data/dev.jsonl
  train_questions: ../real/splits/data/sft.jsonl
  corpus: ../real/splits/data/corpus.jsonl
  normalization: squad
  outcome: f1
  top_k: 1
  max_result_chars: 350
max_turns: 5
max_tokens: 32
max_context_tokens: 1024
