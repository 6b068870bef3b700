# 2WikiMultiHopQA's dev questions. Without env.corpus or a URL, their own passages are pooled.
task: agentic_rag_2wiki
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini
version: 3

env:
  hub_questions: RUC-NLPIR/FlashRAG_datasets/2wikimultihopqa/dev.jsonl
  hub_train_questions: RUC-NLPIR/FlashRAG_datasets/2wikimultihopqa/train.jsonl
