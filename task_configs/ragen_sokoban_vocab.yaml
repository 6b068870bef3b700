# Sokoban drawn in other symbols.
task: ragen_sokoban_vocab
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_sokoban
version: 2

instances: sokoban_vocab_val
env:
  symbols: {wall: W, floor: ., target: G, box: B, box_on_target: C, player: A, player_on_target: "@"}
