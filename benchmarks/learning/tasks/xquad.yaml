# Plain RAG on XQuAD, sized for a model of 135M parameters on a CPU. The stage xquad/splits writes the files.
task: xquad
extends: agentic_rag_mini
prompt_template: "{{ passages }}\n\nQuestion: {{ question }}\nAnswer in as few words as possible."
prefill: "Answer:"
outcome: f1
env:
  mode: plain_rag
  questions: ../xquad/splits/data/dev.jsonl
  train_questions: ../xquad/splits/data/rl.jsonl
  corpus: ../xquad/splits/data/corpus.jsonl
  normalization: squad
  top_k: 1
max_turns: 1
max_tokens: 10
max_context_tokens: 2048
