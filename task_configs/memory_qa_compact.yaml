# agentic_rag_multi under `memory: compact`, for the group `memory`.
task: memory_qa_compact
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_multi
version: 1

memory: compact
