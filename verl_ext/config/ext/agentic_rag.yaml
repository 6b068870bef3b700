# @package _global_
# AgenticRAG-R1 under GRPO. The CPU sizes are a trial run for two cores.

defaults:
  - base
  - _self_

ext:
  recipe: agentic_rag
  tasks: [agentic_rag_mini]
  max_turns: ${ext.unless_own:max_turns,${ext.by_device:null,4}}
  max_tokens: ${ext.unless_own:max_tokens,${ext.by_device:null,48}}
  # With no example, the CPU's model writes no well-formed action, and all rewards are equal.
  num_fewshot: ${ext.if_untouched:agentic_rag_mini,HuggingFaceTB/SmolLM2-135M-Instruct,${ext.by_device:null,1}}
  rewards:
    format: 0.1
    retrieval: 0.2
    memory: 0.2
  rejection:
    rule: upper_bound

data:
  train_batch_size: ${ext.per_rank:${ext.by_device:16,2}}
  val_max_samples: ${ext.by_device:256,4}

algorithm:
  adv_estimator: grpo

actor_rollout_ref:
  model:
    path: ${ext.by_device:Qwen/Qwen2.5-1.5B-Instruct,HuggingFaceTB/SmolLM2-135M-Instruct}
  actor:
    use_kl_loss: true
  rollout:
    n: ${ext.by_device:8,4}

trainer:
  experiment_name: agentic_rag
  total_training_steps: ${ext.by_device:300,3}
  test_freq: 25  # so that every checkpoint is validated
  save_freq: ${ext.by_device:50,-1}
