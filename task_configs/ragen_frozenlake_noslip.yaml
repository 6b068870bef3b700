# FrozenLake on ice that never slips.
task: ragen_frozenlake_noslip
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_frozenlake
version: 2

env: {slippery: false}
