# ragen_bandit with the paper's limits.
task: ragen_bandit_paper
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_bandit
version: 2

max_tokens: 500
max_context_tokens: 3600
strict: true
