# Someone else's environment, by its Gymnasium id. It speaks numbers, so the YAML gives them words.
task: blackjack
class: !function ragen_tasks.harness.MultiTurnTask

env_id: Blackjack-v1
instructions: >
  You are playing blackjack. Hit to draw a card, or stick to let the dealer draw up to 17 or more. You win with a
  higher total than the dealer's, and lose at once above 21.
observation: "Your total is {0}. The dealer shows {1}. Aces that you count as 11: {2}."
actions: {Hit: 1, Stick: 0}
success: reward > 0

validation_seeds: {start: 0, count: 256}
train_seeds: {start: 10000, count: 4096}
max_turns: 6
