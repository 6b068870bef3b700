# Joined questions and a shop, each under seven memory rules and one token budget. Compare its members: it has no mean.
group: memory
task:
  - memory_qa_full
  - memory_qa_window
  - memory_qa_mask
  - memory_qa_rewrite
  - memory_qa_compact
  - memory_qa_fold
  - memory_qa_stack
  - memory_shop_full
  - memory_shop_window
  - memory_shop_mask
  - memory_shop_rewrite
  - memory_shop_compact
  - memory_shop_fold
  - memory_shop_stack
metadata:
  version: 2
