# FrozenLake by RAGEN-2's rules: 2 actions a turn, coordinates, fewer holes and less slipping.
task: ragen_frozenlake_ragen2
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_frozenlake
version: 2

instances: frozenlake_ragen2_val
generator: {ice: 0.9}
env: {grip: 0.8, coordinates: true}
max_actions_per_turn: 2
max_actions: 10
