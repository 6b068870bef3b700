#!/usr/bin/env bash
# Usage: starpo_3b_8gpus.sh [OVERRIDE...]
# RAGEN's WebShop run: StarPO-S under PPO. docs/reference/gpu.md says which values are the paper's.
set -euo pipefail

exec python -m verl.trainer.main_ppo +ext=starpo ext.device=cuda trainer.n_gpus_per_node=8 \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct \
    'ext.tasks=[ragen_webshop_paper]' \
    trainer.total_training_steps=100 \
    trainer.experiment_name=starpo_3b \
    "$@"
