# Bandit with the second pair of names, which training never shows.
task: ragen_bandit_heldout
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_bandit
version: 2

env: {low_arm: Trader, high_arm: Librarian}
generator: {low_arm: Phoenix, high_arm: Dragon}
first_seed: 379
