# A long episode: TextWorld's cooking game in 12 rooms. It needs `pip install textworld`.
task: textworld_cooking
class: !function ragen_tasks.harness.MultiTurnTask

env_id: cooking.py:Cooking
env: {rooms: 12, ingredients: 5}
instructions: >
  You are in a house. Find the cookbook in the kitchen and examine it. Gather the recipe's ingredients, and cut and cook
  them as it says: a stove fries, an oven roasts and a BBQ grills. To cut, you must hold a knife. A wrong cut or way of
  cooking loses the game. Then, in the kitchen, prepare meal and eat meal.
  Commands start with look, inventory, go, examine, open, take, drop, cook, slice, chop, dice, prepare or eat, as in
  "go north", "take carrot from fridge", "cook carrot with oven" or "dice carrot with knife".
example: look
success: info.success

memory: compact
max_turns: 100
max_tokens: 256
max_context_tokens: 2560
rollouts: 1

validation_seeds: {start: 0, count: 32}
train_seeds: {start: 10000, count: 256}
step_timeout: 1800  # games are compiled one at a time on first use, and a reset waits its turn
