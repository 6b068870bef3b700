# Sokoban by RAGEN-2's rules: 2 actions a turn, with coordinates.
task: ragen_sokoban_ragen2
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_sokoban
version: 2

env: {coordinates: true}
max_actions_per_turn: 2
max_actions: 10
