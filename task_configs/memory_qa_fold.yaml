# agentic_rag_multi under `memory: fold`, for the group `memory`.
task: memory_qa_fold
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_multi
version: 1

memory: fold
