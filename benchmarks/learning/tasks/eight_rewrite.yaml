task: eight_rewrite
extends: memory_rewrite.yaml
env: {objectives: [4, 5, 6, 7, 8, 8], train_size: 1024}
