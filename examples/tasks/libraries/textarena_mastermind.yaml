task: textarena_mastermind
kind: textarena
env_id: Mastermind-v0
