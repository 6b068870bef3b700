# ragen_webshop with the paper's limits: 9 turns of one action.
task: ragen_webshop_paper
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_webshop
version: 2

max_turns: 9
max_actions_per_turn: 1
strict: true
