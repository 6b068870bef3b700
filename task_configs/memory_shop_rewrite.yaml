# memory_shop_stack under `memory: rewrite`, for the group `memory`.
task: memory_shop_rewrite
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_shop_stack
version: 2

memory: rewrite
