# The protocol of the AgenticRAG-R1 paper, on synthetic questions.
task: agentic_rag_mini_paper
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini
version: 1

pop_rule: paper

format: agentic_rag_r1
outcome: f1
max_turns: 10
max_tokens: 2048
max_context_tokens: 6144  # the paper's context of 4,096, and a reply
