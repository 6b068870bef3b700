task: bandit
extends: ragen_bandit
prompt: short
max_tokens: 8
max_context_tokens: 128
