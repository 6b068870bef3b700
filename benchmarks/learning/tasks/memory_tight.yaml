# Four questions fit in this context only if the agent sums up its findings.
task: memory_tight
extends: memory_stack.yaml
env: {objectives: 4, validation_size: 128}
max_tokens: 24
max_context_tokens: 160
