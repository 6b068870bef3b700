# agentic_rag_multi under `memory: rewrite`, for the group `memory`.
task: memory_qa_rewrite
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_multi
version: 2

memory: rewrite
