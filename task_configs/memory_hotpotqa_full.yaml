# HotpotQA's dev questions, 2, 4 or 8 at once, as in MEM1. Without env.corpus or a URL, their own passages are pooled.
task: memory_hotpotqa_full
class: !function ragen_tasks.harness.MultiTurnTask
extends: agentic_rag_hotpotqa
version: 1

env:
  objectives: [2, 4, 8]

memory: full
show_room: true
max_turns: 64
max_tokens: 512
max_context_tokens: 4096
