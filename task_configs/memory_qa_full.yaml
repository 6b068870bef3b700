# agentic_rag_multi under `memory: full`, for the group `memory`.
task: memory_qa_full
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_multi
version: 2

memory: full
