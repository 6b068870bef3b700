# agentic_rag_multi under `memory: window`, for the group `memory`.
task: memory_qa_window
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_multi
version: 2

memory: window
history: 4
