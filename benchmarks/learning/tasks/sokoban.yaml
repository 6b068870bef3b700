# The paper's limits, with only the current board in view.
task: sokoban
extends: ragen_sokoban_paper
prompt: short
history: 0
max_tokens: 12
max_context_tokens: 128
train_size: 3200
