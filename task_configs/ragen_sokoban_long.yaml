# ragen_sokoban with 8,192 tokens a turn, for reasoning models.
task: ragen_sokoban_long
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_sokoban
version: 2

max_tokens: 8192
max_context_tokens: 45056
