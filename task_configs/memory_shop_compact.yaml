# memory_shop_stack under `memory: compact`, for the group `memory`.
task: memory_shop_compact
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_shop_stack
version: 1

memory: compact
