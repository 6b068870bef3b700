# ragen_frozenlake_paper, asking for answers without reasoning.
task: ragen_frozenlake_paper_nothink
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_frozenlake_paper
version: 1

think: false
