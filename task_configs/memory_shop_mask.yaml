# memory_shop_stack under `memory: mask`, for the group `memory`.
task: memory_shop_mask
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_shop_stack
version: 1

memory: mask
history: 1
