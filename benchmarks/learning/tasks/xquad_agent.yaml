# The same questions, for an agent that writes its own query.
task: xquad_agent
extends: agentic_rag_mini
prompt_template: "Question: {{ question }}\nSearch, and then answer in as few words as possible."
prompt: short
memory: reminder.py:Reminder
outcome: f1
env:
  questions: ../xquad/splits/data/dev.jsonl
  train_questions: ../xquad/splits/data/rl.jsonl
  corpus: ../xquad/splits/data/corpus.jsonl
  normalization: squad
  top_k: 1
  max_result_chars: 480
max_turns: 2
max_tokens: 32
max_context_tokens: 2048
