# memory_shop_stack under `memory: fold`, for the group `memory`.
task: memory_shop_fold
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_shop_stack
version: 1

memory: fold
