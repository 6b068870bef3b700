# FRAMES under the protocol of the AgenticRAG-R1 paper.
task: agentic_rag_frames_paper
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_mini_paper
version: 1

env:
  hub_questions: google/frames-benchmark/test.tsv
