# @package _global_
# What every recipe shares: our parts in verl's seams, and what differs between GPUs and the CPU backend.
# ${ext.by_device:A,B} is A on GPUs and B on the CPU. The command line overrides anything here.

hydra:
  callbacks:
    verl_ext:
      _target_: verl_ext.trainer.launch.Launch

ext:
  device: auto
  pop_mask: auto
  max_failed_share: 0.1
  hang_seconds: 120
  bi_level_gae: false
  turn_gamma: 0.95
  # null keeps the task's own value.
  max_turns: null
  max_tokens: null
  max_context_tokens: null
  memory: null
  history: null
  pop_rule: null
  format: null
  step_timeout: null
  system: null
  instructions: null
  prompt_template: null
  outcome: null
  judge: null
  tools: null
  agent: null
  env: {}
  rewards:
    format: 0.0
    retrieval: 0.0
    memory: 0.0
    custom: {}
    limit: 0.5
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

data:
  custom_cls:
    path: pkg://verl_ext.trainer.dataset
    name: TaskDataset
  ext: ${ext}  # verl gives a dataset only this section
  train_files: task:train
  val_files: task:validation
  seed: 0
  max_prompt_length: 1024
  max_response_length: ${ext.longest_response:}  # a row holds what was popped, so it is longer than any one context
  dataloader_num_workers: 0

actor_rollout_ref:
  model:
    enable_gradient_checkpointing: ${ext.by_device:true,false}
    use_fused_kernels: ${ext.by_device:null,false}  # null: wherever the model allows it
  actor:
    strategy: fsdp2
    ppo_mini_batch_size: ${ext.kept_instances:}  # one update a step
    use_dynamic_bsz: true  # rows in one micro-batch share their prefixes
    ppo_micro_batch_size_per_gpu: 1
    ppo_max_token_len_per_gpu: ${ext.by_device:16384,4096}  # a longer row stands alone
    use_torch_compile: false  # verl would compile only the entropy, again for every length
    entropy_from_logits_with_chunking: true
    fsdp_config: &fsdp
      use_torch_compile: ${actor_rollout_ref.actor.use_torch_compile}
      mixed_precision:
        param_dtype: ${ext.by_device:bf16,fp32}
  ref:
    log_prob_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
    fsdp_config: *fsdp
  rollout:
    name: ${ext.by_device:vllm,transformers}
    dtype: ${ext.by_device:bfloat16,float32}
    tensor_model_parallel_size: 1
    log_prob_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
    val_kwargs:
      temperature: ${ext.task_temperature:}
    agent:
      default_agent_loop: verl_ext
      num_workers: ${ext.by_device:8,1}

critic:
  strategy: fsdp2
  ppo_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
  ppo_infer_max_token_len_per_gpu: ${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}
  fsdp: *fsdp
  model:
    path: ${actor_rollout_ref.model.path}
    enable_gradient_checkpointing: ${actor_rollout_ref.model.enable_gradient_checkpointing}

reward:
  num_workers: 0  # episodes bring their own rewards

transfer_queue:
  backend:
    SimpleStorage:
      num_data_storage_units: ${ext.by_device:2,1}  # each reserves a CPU

trainer:
  logger: [console]
  project_name: verl_ext
  log_val_generations: 8
  n_gpus_per_node: ${ext.by_device:${ext.gpus:},1}
  v1:
    trainer_mode: verl_ext

ray_kwargs:
  ray_init:
    runtime_env:
      env_vars:
        VERL_USE_EXTERNAL_MODULES: verl_ext.trainer.plugin
        VERL_ENGINE_VENDOR: verl_ext
