task: researcher
extends: agentic_rag_mini
agent: researcher.py:agent
env: {top_k: 1}
