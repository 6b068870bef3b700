# agentic_rag_multi under `memory: mask`, for the group `memory`.
task: memory_qa_mask
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_multi
version: 1

memory: mask
history: 2
