# memory_easy_full under `memory: fold`, for the group `memory_easy`.
task: memory_easy_fold
class: !function ragen_tasks.harness.MultiTurnTask
extends: memory_easy_full
version: 1

memory: fold
