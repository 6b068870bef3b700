# Natural Questions' open-domain test split. It needs env.corpus, or a URL as env.retriever.
task: agentic_rag_nq
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini
version: 3

env:
  hub_questions: RUC-NLPIR/FlashRAG_datasets/nq/test.jsonl
  hub_train_questions: RUC-NLPIR/FlashRAG_datasets/nq/train.jsonl
