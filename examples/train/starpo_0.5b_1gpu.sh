#!/usr/bin/env bash
# Usage: starpo_0.5b_1gpu.sh [OVERRIDE...]
# RAGEN's Sokoban run: StarPO-S under PPO. docs/reference/gpu.md says which values are the paper's.
set -euo pipefail

exec python -m verl.trainer.main_ppo +ext=starpo ext.device=cuda trainer.n_gpus_per_node=1 \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct \
    'ext.tasks=[ragen_sokoban_paper]' \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.3 \
    trainer.experiment_name=starpo_0.5b \
    "$@"
