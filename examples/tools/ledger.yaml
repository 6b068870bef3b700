# Search, a calculator, an MCP server, the stack and a reward of one's own, under native function calling.
task: ledger
extends: agentic_rag_mini
format: tool_calls
memory: stack
system: You keep the books of a small harbour.
instructions: Look each figure up, and leave the arithmetic to your tools.
tools:
  - ledger.py:calculate
  - mcp: {command: [python, units_server.py]}
outcome: ledger.py:close_enough
env:
  questions: test.csv
  train_questions: train.csv
  corpus: cargo.jsonl
  top_k: 1
