# The protocol of the AgenticRAG-R1 paper, on the questions of search_r1_tiny.yaml.
task: paper_tiny
extends: agentic_rag_mini_paper
prompt: short
env: {hops: [1, 2, 2, 3], top_k: 1, dead_end_rate: 0}
max_tokens: 32
max_context_tokens: 512
