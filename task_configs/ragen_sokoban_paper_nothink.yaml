# ragen_sokoban_paper, asking for answers without reasoning.
task: ragen_sokoban_paper_nothink
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_sokoban_paper
version: 2

think: false
