#!/usr/bin/env bash
# Usage: RETRIEVER=URL JUDGE=URL JUDGE_MODEL=NAME agentic_rag_3b_8gpus.sh [OVERRIDE...]
# AgenticRAG-R1's main run. with_servers.py starts the retriever and the judge, and sets these variables.
set -euo pipefail

exec python -m verl.trainer.main_ppo +ext=agentic_rag_paper \
    "ext.device=${TRAIN_DEVICE:-cuda}" "trainer.n_gpus_per_node=${TRAIN_GPUS:-8}" \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct \
    'ext.tasks=[agentic_rag_hotpotqa,agentic_rag_2wiki]' \
    "ext.env.retriever='${RETRIEVER:?set it to the URL of a retrieval server}'" \
    "ext.rewards.judge={url:'${JUDGE:?set it to the URL of a chat API, ending in /v1}',model:'${JUDGE_MODEL:?set it to the name of the model there}'}" \
    trainer.experiment_name=agentic_rag_3b \
    "$@"
