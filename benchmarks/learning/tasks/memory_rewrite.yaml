task: memory_rewrite
extends: memory_stack.yaml
memory: rewrite
