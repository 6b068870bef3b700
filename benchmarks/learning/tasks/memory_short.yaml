# Shorter results, so that a new model cannot find things by their distance.
task: memory_short
extends: memory_stack.yaml
env: {objectives: [1, 2, 3, 4], top_k: 1}
