#!/usr/bin/env bash
# Usage: examples/demo.sh [FOLDER]
# A model from nothing learns to search by RL, on two CPU cores. WARMUP_STEPS, RL_STEPS and LIMIT shorten it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tasks=$root/benchmarks/learning/tasks
out=${1:-outputs/demo-$(date +%Y%m%d-%H%M%S)}
warmup_steps=${WARMUP_STEPS:-1200}
export OMP_NUM_THREADS=1  # models this small gain nothing from more
mkdir -p "$out"
cd "$out"

score() {  # MODEL TASK
    lm_eval --model hf --model_args "pretrained=$1" --tasks "$tasks/$2.yaml" --device cpu --batch_size 256 \
        --metadata '{"ragen": {"rollouts": 1}}' --log_samples --output_path "scores/$1" ${LIMIT:+--limit "$LIMIT"}
}

echo "== verl-ext warmup: learn the actions from a teacher, and then a habit of answering too early"
verl-ext warmup "$tasks/search_easy.yaml" "$tasks/search_one.yaml" --steps "$warmup_steps" --out taught
verl-ext warmup "$tasks/search_one.yaml" --model taught --mistakes 0.7 --steps 60 --lr 3e-4 --out before

echo "== lm_eval: before RL"
score before search_one

echo "== verl: GRPO on other questions, under the pop mask"
"$root/scripts/local-ray" python -m verl.trainer.main_ppo +ext=agentic_rag "ext.tasks=['$tasks/search_one.yaml']" \
    ext.device=cpu ext.max_turns=null ext.max_tokens=null \
    actor_rollout_ref.model.path=before actor_rollout_ref.actor.optim.lr=1e-4 \
    data.train_batch_size=16 actor_rollout_ref.rollout.n=8 "trainer.total_training_steps=${RL_STEPS:-24}" \
    trainer.val_before_train=false trainer.test_freq=-1 trainer.save_freq=100 trainer.default_local_dir=run

echo "== verl-ext export, and lm_eval again"
verl-ext export run --out after
score after search_one

echo "== Sokoban: a second model, from the solver's episodes alone"
verl-ext warmup "$tasks/sokoban.yaml" --steps $((warmup_steps / 2)) --out pusher
score pusher sokoban

ragen-tasks report scores
python "$root/examples/demo_summary.py"
