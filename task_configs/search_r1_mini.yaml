# Search-R1's protocol on synthetic questions, of up to the four searches that it allows.
task: search_r1_mini
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini
version: 1

env:
  normalization: squad
  dead_end_rate: 0

format: search_r1
max_turns: 5  # four rounds, and a last reply whose search is not run
max_tokens: 500
max_context_tokens: 5120  # a prompt, four replies with their results, and the last reply
