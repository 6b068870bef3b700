# Three of XQuAD's questions at once. The context holds two passages.
task: joined_full
extends: xquad_agent.yaml
prompt_template: "Questions: {{ question }}\nSearch for each, and answer in as few words as possible."
memory: repeating.py:Full
env:
  questions: ../joined/questions/data/dev.jsonl
  train_questions: ../joined/questions/data/rl.jsonl
  objectives: 3
max_turns: 7
max_tokens: 48
max_context_tokens: 450
