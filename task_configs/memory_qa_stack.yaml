# agentic_rag_multi under `memory: stack`, for the group `memory`.
task: memory_qa_stack
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_multi
version: 2

memory: stack
