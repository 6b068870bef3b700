# Push one box onto its target, on 6 x 6 boards.
task: ragen_sokoban
class: !function ragen_tasks.harness.MultiTurnTask
format_version: 1
version: 2
kind: sokoban

instances: sokoban_val
generator: {size: 6, boxes: 1, min_moves: 1, max_moves: 10}
instructions: >
  You are playing Sokoban. Push every box onto a target to win. Walking into a box pushes it one cell, unless a wall
  or another box is behind it. You cannot pull a box.

max_turns: 5
max_actions_per_turn: 10
max_tokens: 400
max_context_tokens: 4096

rollouts: 16
temperature: 0.5
