# ragen_frozenlake_paper, asking for answers without reasoning.
task: ragen_frozenlake_paper_nothink
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_frozenlake_paper
version: 2

think: false
