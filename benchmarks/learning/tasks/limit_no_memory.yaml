task: limit_no_memory
extends: limit.yaml
env: {memory_actions: false}
