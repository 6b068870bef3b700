# @package _global_
# What every `+ext=` run shares: our trainer and engines, and what differs between GPUs and the CPU backend.
# Nothing here changes what a synchronous run learns. ${ext.by_device:A,B} is A on GPUs and B on the CPU.
# ${ext.unless_own:KEY,A} is A unless a task YAML of the user's sets KEY.
# The keys under `ext` and their defaults come from schema.py and from the tasks' declarations.

hydra:
  callbacks:
    verl_ext:
      _target_: verl_ext.trainer.launch.Launch

algorithm:
  rollout_correction:
    rollout_is: ${ext.off_policy_weights:}

actor_rollout_ref:
  model:
    enable_gradient_checkpointing: ${ext.by_device:true,null}  # null: where activations would pass 1 GiB
    use_fused_kernels: ${ext.by_device:null,false}  # null: wherever the model allows it
  actor:
    strategy: fsdp2
    ppo_max_token_len_per_gpu: ${ext.by_device:16384,4096}  # of one forward pass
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
    agent:
      num_workers: ${ext.by_device:8,1}

critic:
  strategy: fsdp2
  ppo_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
  ppo_infer_max_token_len_per_gpu: ${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}
  fsdp: *fsdp
  model:
    path: ${actor_rollout_ref.model.path}
    enable_gradient_checkpointing: ${actor_rollout_ref.model.enable_gradient_checkpointing}

transfer_queue:
  backend:
    SimpleStorage:
      num_data_storage_units: ${ext.by_device:2,1}  # each reserves a CPU
      required_node_resource: CPU  # or one may be pinned to a head node that has none

trainer:
  n_gpus_per_node: ${ext.by_device:${ext.gpus:},1}
  v1:
    trainer_mode: verl_ext
    sampler:
      max_off_policy_strategy: wait  # verl's `drop` trains less on slow episodes

ray_kwargs:
  ray_init:
    runtime_env:
      env_vars:
        VERL_USE_EXTERNAL_MODULES: verl_ext.trainer.plugin
        VERL_ENGINE_VENDOR: verl_ext
