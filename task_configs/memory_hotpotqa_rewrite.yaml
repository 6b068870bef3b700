# memory_hotpotqa_full under `memory: rewrite`, for the group `memory_hotpotqa`.
task: memory_hotpotqa_rewrite
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_hotpotqa_full
version: 1

memory: rewrite
