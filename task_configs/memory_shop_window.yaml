# memory_shop_stack under `memory: window`, for the group `memory`.
task: memory_shop_window
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_shop_stack
version: 2

memory: window
history: 2
