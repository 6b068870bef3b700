# ragen_bandit_heldout_reversed with the paper's limits.
task: ragen_bandit_heldout_reversed_paper
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_bandit_heldout_reversed
version: 2

max_tokens: 500
max_context_tokens: 3600
strict: true
