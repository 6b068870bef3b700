# memory_easy_full under `memory: stack`, for the group `memory_easy`.
task: memory_easy_stack
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_easy_full
version: 1

memory: stack
