# The first rung of the memory benchmark, under seven rules. Compare its members: it has no mean.
group: memory_easy
task:
  - memory_easy_full
  - memory_easy_window
  - memory_easy_mask
  - memory_easy_rewrite
  - memory_easy_compact
  - memory_easy_fold
  - memory_easy_stack
metadata:
  version: 1
