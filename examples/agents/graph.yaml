task: graph
extends: agentic_rag_mini
agent: graph.py:agent
env: {top_k: 1}
