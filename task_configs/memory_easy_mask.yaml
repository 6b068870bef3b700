# memory_easy_full under `memory: mask`, for the group `memory_easy`.
task: memory_easy_mask
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_easy_full
version: 1

memory: mask
history: 1
