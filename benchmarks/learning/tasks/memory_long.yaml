# Longer results, for the same reason.
task: memory_long
extends: memory_stack.yaml
env: {top_k: 5}
