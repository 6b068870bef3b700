task: gem_mastermind
kind: gem
env_id: game:Mastermind-v0-easy
