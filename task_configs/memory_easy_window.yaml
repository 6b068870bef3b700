# memory_easy_full under `memory: window`, for the group `memory_easy`.
task: memory_easy_window
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_easy_full
version: 1

memory: window
history: 2
