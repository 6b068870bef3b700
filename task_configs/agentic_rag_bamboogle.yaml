# Bamboogle. It needs env.corpus, or a URL as env.retriever.
task: agentic_rag_bamboogle
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini
version: 3

env:
  hub_questions: RUC-NLPIR/FlashRAG_datasets/bamboogle/test.jsonl
