#!/usr/bin/env bash
# Usage: examples/reading/train.sh [OVERRIDE...]
# SmolLM2-135M-Instruct learns by GRPO alone to read an answer off three passages, on two CPU cores.
exec python -m verl.trainer.main_ppo +ext=agentic_rag "ext.tasks=['$(dirname "$0")/reading.yaml']" \
    actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
    actor_rollout_ref.actor.optim.lr=2e-5 actor_rollout_ref.actor.use_kl_loss=false \
    data.train_batch_size=8 actor_rollout_ref.rollout.n=8 data.val_max_samples=64 \
    trainer.total_training_steps=12 trainer.test_freq=4 trainer.experiment_name=reading "$@"
