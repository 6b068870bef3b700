# HotpotQA under the protocol of the AgenticRAG-R1 paper.
task: agentic_rag_hotpotqa_paper
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini_paper
version: 1

env:
  hub_questions: hotpotqa/hotpot_qa/distractor/validation-00000-of-00001.parquet
  hub_train_questions: RUC-NLPIR/FlashRAG_datasets/hotpotqa/train.jsonl
