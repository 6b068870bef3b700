# Bandit with the names swapped, so that they mislead.
task: ragen_bandit_reversed
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_bandit
version: 2

env: {low_arm: Dragon, high_arm: Phoenix}
