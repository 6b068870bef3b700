# Two boxes on 8 x 8 boards.
task: ragen_sokoban_larger
class: !function ragen_tasks.harness.MultiTurnTask
extends: ragen_sokoban
version: 2

instances: sokoban_larger_val
generator: {size: 8, boxes: 2}
