# An environment of your own, in a file beside this one. It lists no actions, so they are free text.
task: guess_number
class: !function ragen_tasks.harness.MultiTurnTask

env_id: guess_number.py:GuessNumber
env: {highest: 100}
instructions: Find my secret number. After each guess I say whether it is higher or lower.
example: "17"
success: info.found

validation_seeds: {start: 0, count: 64}
train_seeds: {start: 10000, count: 1024}
max_turns: 7
