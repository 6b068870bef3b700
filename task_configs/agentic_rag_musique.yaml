# MuSiQue's answerable dev questions. It needs env.corpus, or a URL as env.retriever.
task: agentic_rag_musique
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini
version: 3

env:
  hub_questions: RUC-NLPIR/FlashRAG_datasets/musique/dev.jsonl
  hub_train_questions: RUC-NLPIR/FlashRAG_datasets/musique/train.jsonl
