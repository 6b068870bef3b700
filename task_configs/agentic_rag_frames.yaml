# FRAMES. It needs env.corpus, or a URL as env.retriever.
task: agentic_rag_frames
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini
version: 3

env:
  hub_questions: google/frames-benchmark/test.tsv
