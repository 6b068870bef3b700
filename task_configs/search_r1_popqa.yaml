# The questions of PopQA in Search-R1's test file.
task: search_r1_popqa
class: !function ragen_tasks.harness.MultiTurnTask
extends: search_r1_all
version: 1

env:
  source: popqa
