# The agent of examples/agents, with a search that answers from the question's own row.
task: lookout
extends: agentic_rag_mini
agent: researcher.py:agent
tools: [lookout.py:Lookout]
prompt: short
max_turns: 5
max_tokens: 4
max_context_tokens: 256
temperature: 1
env:
  mode: no_retrieval
  questions: ../agent/questions/files/test.csv
  train_questions: ../agent/questions/files/train.csv
