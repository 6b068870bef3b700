# Search-R1's own files: it trains on NQ and HotpotQA, and tests on seven sets.
# It needs env.corpus, or a URL as env.retriever.
task: search_r1_all
class: !function ragen_tasks.harness.MultiTurnTask
extends: search_r1_mini
version: 1

env:
  hub_questions: PeterJinGo/nq_hotpotqa_train/test.parquet
  hub_train_questions: PeterJinGo/nq_hotpotqa_train/train.parquet
