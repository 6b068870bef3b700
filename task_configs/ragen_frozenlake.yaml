# Cross a 4 x 4 lake on ice that slips two times in three.
task: ragen_frozenlake
class: !function ragen_tasks.harness.MultiTurnTask
format_version: 1
version: 2
kind: frozenlake

instances: frozenlake_val
generator: {size: 4, ice: 0.8}
instructions: >
  You are crossing a frozen lake. Reach the goal to win. Falling into a hole loses the game, and a step off the edge
  leaves you where you are.

max_turns: 5
max_actions_per_turn: 10
max_tokens: 400
max_context_tokens: 4096

rollouts: 16
temperature: 0.5
