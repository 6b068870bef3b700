# @package _global_
# Our engines, prefix sharing, rejection and gap check, for a verl run with its own dataset, agent loop and reward.
# Whatever shapes training keeps verl's default.

defaults:
  - core
  - _self_

ext:
  recipe: pop_mask
  rewards:
    idle_costs: false  # the reward is the user's, as it is

data:
  dataloader_num_workers: ${ext.by_device:8,0}

actor_rollout_ref:
  actor:
    use_dynamic_bsz: ${ext.is_unset:${.ppo_micro_batch_size_per_gpu},${.ppo_micro_batch_size}}

reward:
  num_workers: ${ext.by_device:8,1}

trainer:
  save_freq: 1000000000  # only the last step, which verl saves under any positive value
