# @package _global_
# What the recipes share that train on tasks. The command line overrides anything here.

defaults:
  - core
  - _self_

ext:
  transcript_freq: 10
  think_end_token: null  # as in lm-eval: all of a reply up to this text or id is reasoning
  bi_level_gae: false
  gigpo: 0.0  # the weight of GiGPO's step advantage
  turn_gamma: 0.95
  # null keeps the task's own value.
  max_turns: null
  max_tokens: null
  max_context_tokens: null
  memory: null
  history: null
  pop_rule: null
  without_actions: null
  format: null
  max_observation_tokens: null
  retry_note: null
  step_timeout: null
  max_open_envs: null
  check_server: null
  encoding: null
  system: null
  instructions: null
  prompt_template: null
  outcome: null
  judge: null
  tools: null
  tool_timeout: null
  max_tool_chars: null
  num_fewshot: null
  show_room: null
  agent: null
  env: {}
  rewards:
    format: 0.0
    retrieval: 0.0
    memory: 0.0
    custom: {}
    limit: 0.5
    scheme: levelled
    mask_backtracked: false
    idle_costs: true
    judge: lexical
    judge_model: null
    judge_timeout: 60
    judge_concurrency: 16
    judge_max_tokens: 256
  rejection:
    rule: none
    keep: 0.5
    k: 1.0
    top_p: 0.9
  collapse:
    freq: 0
    samples: 64
  early_stop: false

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
