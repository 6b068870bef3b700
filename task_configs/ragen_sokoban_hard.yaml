# Two boxes on 8 x 8 boards that take 18 to 45 moves, which luck cannot pass.
task: ragen_sokoban_hard
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_sokoban
version: 2

instances: sokoban_hard
generator: {size: 8, boxes: 2, min_moves: 18, max_moves: 45}
