# Search-R1's protocol for a tiny model: no instructions, and one passage a search.
task: search_r1_tiny
extends: search_r1_mini
prompt: short
env: {hops: [1, 2, 2, 3], top_k: 1}
max_tokens: 32
max_context_tokens: 512
