# MuSiQue under the protocol of the AgenticRAG-R1 paper.
task: agentic_rag_musique_paper
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini_paper
version: 1

env:
  hub_questions: RUC-NLPIR/FlashRAG_datasets/musique/dev.jsonl
  hub_train_questions: RUC-NLPIR/FlashRAG_datasets/musique/train.jsonl
