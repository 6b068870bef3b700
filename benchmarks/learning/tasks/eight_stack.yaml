task: eight_stack
extends: memory_stack.yaml
env: {objectives: [4, 5, 6, 7, 8, 8], train_size: 1024}
