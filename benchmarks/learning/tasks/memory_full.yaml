task: memory_full
extends: memory_stack.yaml
memory: full
