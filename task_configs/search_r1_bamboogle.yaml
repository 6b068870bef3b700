# The questions of Bamboogle in Search-R1's test file.
task: search_r1_bamboogle
class: !function ragen_tasks.harness.MultiTurnTask
extends: search_r1_all
version: 1

env:
  source: bamboogle
