task: textarena_guess_number
kind: textarena
env_id: GuessTheNumber-v0
