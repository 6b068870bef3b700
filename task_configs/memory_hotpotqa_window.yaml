# memory_hotpotqa_full under `memory: window`, for the group `memory_hotpotqa`.
task: memory_hotpotqa_window
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_hotpotqa_full
version: 1

memory: window
history: 4
