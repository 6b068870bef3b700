# memory_hotpotqa_full under `memory: mask`, for the group `memory_hotpotqa`.
task: memory_hotpotqa_mask
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_hotpotqa_full
version: 1

memory: mask
history: 2
