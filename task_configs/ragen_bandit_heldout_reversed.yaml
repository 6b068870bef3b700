# Bandit with the second pair of names, swapped.
task: ragen_bandit_heldout_reversed
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_bandit_heldout
version: 2

env: {low_arm: Librarian, high_arm: Trader}
generator: {low_arm: Dragon, high_arm: Phoenix}
