task: gem_guess_number
kind: gem
env_id: game:GuessTheNumber-v0-hard
