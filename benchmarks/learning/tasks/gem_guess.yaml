task: gem_guess
kind: gem
env_id: game:GuessTheNumber-v0-easy
env: {max_number: 7, max_turns: 3}
prompt: short
max_turns: 3
max_tokens: 8
max_context_tokens: 128
rollouts: 1
train_seeds: [10032, 10006, 10001, 10002, 10000, 10020, 10003]  # one for each secret, so that every batch is balanced
