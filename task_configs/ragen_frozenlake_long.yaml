# ragen_frozenlake with 8,192 tokens a turn, for reasoning models.
task: ragen_frozenlake_long
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_frozenlake
version: 2

max_tokens: 8192
max_context_tokens: 45056
