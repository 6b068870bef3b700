# ragen_bandit_paper, asking for answers without reasoning.
task: ragen_bandit_paper_nothink
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_bandit_paper
version: 2

think: false
