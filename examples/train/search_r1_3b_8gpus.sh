#!/usr/bin/env bash
# Usage: RETRIEVER=URL search_r1_3b_8gpus.sh [OVERRIDE...]
# The Search-R1 baseline under GRPO, on NQ and HotpotQA. with_servers.py starts the retriever, and sets these variables.
set -euo pipefail

exec python -m verl.trainer.main_ppo +ext=search_r1 \
    "ext.device=${TRAIN_DEVICE:-cuda}" "trainer.n_gpus_per_node=${TRAIN_GPUS:-8}" \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct \
    'ext.tasks=[search_r1_all]' \
    "ext.env.retriever='${RETRIEVER:?set it to the URL of a retrieval server}'" \
    trainer.experiment_name=search_r1_3b \
    "$@"
