task: smol
extends: agentic_rag_mini
agent: smol.py:agent
env: {top_k: 1}
