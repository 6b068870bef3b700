task: eight_full
extends: memory_full.yaml
env: {objectives: [4, 5, 6, 7, 8, 8], train_size: 1024}
