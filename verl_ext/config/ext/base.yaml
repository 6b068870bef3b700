# @package _global_
# What the recipes share that train on tasks. The user's YAML and command line override anything here.

defaults:
  - core
  - _self_

data:
  custom_cls:
    path: pkg://verl_ext.trainer.dataset
    name: TaskDataset
  ext: ${ext}  # verl gives a dataset only this section
  train_files: task:train
  val_files: task:validation
  seed: 0
  max_prompt_length: 1024
  max_response_length: ${ext.longest_reply:}  # verl's default for a reply. Nothing limits a packed sequence
  dataloader_num_workers: 0

algorithm:
  filter_groups:
    max_num_gen_batches: 10  # DAPO's. With no limit, a model that never succeeds is sampled for ever

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: ${ext.kept_instances:}  # one update a step
    use_dynamic_bsz: true  # rows in one micro-batch share their prefixes
    ppo_micro_batch_size_per_gpu: 1
  rollout:
    val_kwargs:
      temperature: ${ext.task_temperature:}
    agent:
      default_agent_loop: verl_ext

reward:
  num_workers: 0  # episodes are scored where they are played

trainer:
  logger: ${oc.create:[console]}  # by the interpolation the launch tells this from a user's own [console]
  project_name: verl_ext
  log_val_generations: 8
  max_actor_ckpt_to_keep: 2
  max_critic_ckpt_to_keep: 2
