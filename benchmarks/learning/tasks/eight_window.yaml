task: eight_window
extends: memory_window.yaml
env: {objectives: [4, 5, 6, 7, 8, 8], train_size: 1024}
