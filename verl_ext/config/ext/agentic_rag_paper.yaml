# @package _global_
# The experiment of the AgenticRAG-R1 paper. docs/reference/protocols.md says which values are ours.
# It needs a judge: 'ext.rewards.judge={url:URL,model:NAME}'.

defaults:
  - agentic_rag
  - _self_

ext:
  recipe: agentic_rag_paper
  tasks: [agentic_rag_mini_paper]
  format: agentic_rag_r1
  max_tokens: ${ext.unless_own:max_tokens,${ext.by_device:2048,48}}
  # The paper's context of 4,096, and a reply
  max_context_tokens: ${ext.unless_own:max_context_tokens,${ext.by_device:6144,4096}}
  outcome: f1
  pop_rule: paper
  rewards:
    scheme: paper
    format: 1.0
    retrieval: 1.0
    memory: 1.0
    limit: 5.0  # the budget, which the paper does not give
    judge: null
  rejection:
    rule: paper
    keep: 0.6

data:
  train_batch_size: ${ext.by_device:16,4}

actor_rollout_ref:
  model:
    path: ${ext.by_device:Qwen/Qwen2.5-3B-Instruct,HuggingFaceTB/SmolLM2-135M-Instruct}
  actor:
    optim:
      lr: 1e-6
    kl_loss_coef: 0.04
    clip_ratio: 0.1
    clip_ratio_low: 0.1
    clip_ratio_high: 0.1
    ppo_epochs: 2
  rollout:
    n: 4
    temperature: 0.7

trainer:
  experiment_name: agentic_rag_paper
