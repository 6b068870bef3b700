# agentic_rag_mini, without its instructions.
task: search
extends: agentic_rag_mini
prompt: short
max_tokens: 24
max_context_tokens: 1024
