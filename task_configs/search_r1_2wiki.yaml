# The questions of 2WikiMultihopQA in Search-R1's test file.
task: search_r1_2wiki
class: !function ragen_tasks.harness.MultiTurnTask
extends: search_r1_all
version: 1

env:
  source: 2wikimultihopqa
