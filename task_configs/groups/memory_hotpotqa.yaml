# Joined real questions under seven memory rules. Compare its members: it has no mean.
group: memory_hotpotqa
task:
  - memory_hotpotqa_full
  - memory_hotpotqa_window
  - memory_hotpotqa_mask
  - memory_hotpotqa_rewrite
  - memory_hotpotqa_compact
  - memory_hotpotqa_fold
  - memory_hotpotqa_stack
metadata:
  version: 1
