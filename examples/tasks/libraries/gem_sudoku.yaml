task: gem_sudoku
kind: gem
env_id: game:Sudoku-v0-easy
