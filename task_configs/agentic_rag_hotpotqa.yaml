# HotpotQA's dev questions. Without env.corpus or a URL, their own passages are pooled.
task: agentic_rag_hotpotqa
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini
version: 3

env:
  hub_questions: hotpotqa/hotpot_qa/distractor/validation-00000-of-00001.parquet
  hub_train_questions: RUC-NLPIR/FlashRAG_datasets/hotpotqa/train.jsonl
