# memory_shop_stack under `memory: full`, for the group `memory`.
task: memory_shop_full
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_shop_stack
version: 2

memory: full
