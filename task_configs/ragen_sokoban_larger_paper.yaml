# ragen_sokoban_larger with the paper's limits: 5 actions a turn, 10 in all.
task: ragen_sokoban_larger_paper
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_sokoban_larger
version: 2

max_actions_per_turn: 5
max_actions: 10
max_context_tokens: 3600
strict: true
