# One pull of two arms that are known only by name: Phoenix is safe, and Dragon pays more on average.
task: ragen_bandit
class: !function ragen_tasks.harness.MultiTurnTask
format_version: 1
version: 2
kind: bandit

env: {low_arm: Phoenix, high_arm: Dragon}
instructions: >
  You may pull one of two arms, once. One pays a little for certain. The other is a gamble, but pays more on average.
  Their names are your only clue. Work out what each name suggests, and pull the arm that pays more on average.

max_turns: 1
max_actions_per_turn: 1
max_tokens: 400
max_context_tokens: 4096

rollouts: 16
temperature: 0.5
