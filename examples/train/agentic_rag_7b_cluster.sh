#!/usr/bin/env bash
# Usage: CHECKPOINTS=FOLDER RETRIEVER=URL JUDGE=URL JUDGE_MODEL=NAME agentic_rag_7b_cluster.sh [OVERRIDE...]
# The 3B run with the 7B model, on two nodes of 8 GPUs. Start it on a node of a running Ray cluster.
set -euo pipefail
export RAY_ADDRESS=${RAY_ADDRESS:-auto}

exec "$(dirname "$0")/agentic_rag_3b_8gpus.sh" trainer.nnodes=2 \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-7B-Instruct \
    "trainer.default_local_dir='${CHECKPOINTS:?set it to the absolute path of a folder that every node shares}'" \
    trainer.experiment_name=agentic_rag_7b \
    "$@"
