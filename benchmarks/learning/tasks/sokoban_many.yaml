task: sokoban_many
extends: sokoban.yaml
train_size: 16384
