# @package _global_
# Search-R1 under GRPO, with the settings of its second version. The CPU sizes are a trial run for two cores.
# For its own data: ext.tasks=[search_r1_all] ext.env.retriever=URL. docs/reference/protocols.md says what differs.

defaults:
  - agentic_rag
  - _self_

ext:
  recipe: search_r1
  tasks: [search_r1_mini]
  format: search_r1
  max_turns: ${ext.unless_own:max_turns,5}
  max_tokens: ${ext.unless_own:max_tokens,${ext.by_device:500,48}}
  max_context_tokens: ${ext.unless_own:max_context_tokens,${ext.by_device:5120,4096}}
  rewards:  # exact match, and nothing else
    format: 0.0
    retrieval: 0.0
    memory: 0.0
  rejection:
    rule: none

data:
  train_batch_size: ${ext.by_device:512,4}

actor_rollout_ref:
  model:
    path: ${ext.by_device:Qwen/Qwen2.5-3B,HuggingFaceTB/SmolLM2-135M-Instruct}
  actor:
    optim:
      lr: 1e-6
      lr_warmup_steps_ratio: 0.285
    ppo_mini_batch_size: ${ext.by_device:64,${data.train_batch_size}}  # questions; Search-R1 updates on 256 rollouts
    kl_loss_coef: 0.001
  rollout:
    n: 5

trainer:
  experiment_name: search_r1
  total_training_steps: ${ext.by_device:1005,3}
  test_freq: 50
  save_freq: ${ext.by_device:100,-1}
