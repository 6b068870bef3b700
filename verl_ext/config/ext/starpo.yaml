# @package _global_
# RAGEN's StarPO-S under PPO (Wang et al., 2025). The CPU sizes are a trial run for two cores.
# ext.stabilize=false is plain StarPO, and algorithm.adv_estimator=grpo needs no critic.

defaults:
  - base
  - _self_

ext:
  recipe: starpo
  tasks: [ragen_sokoban]
  stabilize: true
  max_tokens: ${ext.unless_own:max_tokens,${ext.by_device:null,32}}
  rejection:
    rule: ${ext.by_stabilize:spread,none}
    keep: 0.25
  collapse:
    freq: 5
    samples: ${ext.by_device:64,8}

data:
  train_batch_size: ${ext.by_device:8,4}
  val_max_samples: ${ext.by_device:-1,4}

algorithm:
  adv_estimator: gae
  norm_adv_by_std_in_grpo: false  # where all rollouts lose, it would magnify their costs of 0.1 an action
  gamma: 1.0
  lam: 1.0
  use_kl_in_reward: ${ext.by_stabilize:false,true}
  kl_penalty: kl
  kl_ctrl:
    kl_coef: 0.001

actor_rollout_ref:
  model:
    path: ${ext.by_device:Qwen/Qwen2.5-0.5B-Instruct,HuggingFaceTB/SmolLM2-135M-Instruct}
  actor:
    ppo_mini_batch_size: ${ext.fill_ranks:${ext.by_device:2,1}}  # 32 episodes on GPUs
    clip_ratio_low: 0.2
    clip_ratio_high: ${ext.by_stabilize:0.28,0.2}
    entropy_coeff: 0.001
    optim:
      lr: 1e-6
  rollout:
    n: ${ext.by_device:16,4}

critic:
  optim:
    lr: 1e-5

trainer:
  experiment_name: starpo
  total_training_steps: ${ext.by_device:200,3}
  test_freq: 10
  save_freq: ${ext.by_device:50,-1}
