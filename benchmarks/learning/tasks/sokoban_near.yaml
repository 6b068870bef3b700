# Training boards of at most five moves, which a weak model sometimes solves. The validation boards are the same.
task: sokoban_near
extends: sokoban.yaml
generator: {max_moves: 5}
train_size: 3744
