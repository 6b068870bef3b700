#!/usr/bin/env bash
# Usage: examples/demo.sh [FOLDER]
# A tiny model learns by RL to keep its context within a budget, on two CPU cores.
# WARMUP_STEPS, RL_STEPS and LIMIT shorten it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tasks=$root/benchmarks/learning/tasks
task=$tasks/memory_tight.yaml
out=${1:-outputs/demo-$(date +%Y%m%d-%H%M%S)}
warmup_steps=${WARMUP_STEPS:-1000}
export OMP_NUM_THREADS=1  # models this small gain nothing from more
mkdir -p "$out"
cd "$out"

score() {  # MODEL
    lm_eval --model hf --model_args "pretrained=$1,dtype=float32" --tasks "$task" --device cpu --batch_size 256 \
        --log_samples --output_path "scores/$1" ${LIMIT:+--limit "$LIMIT"}
}

echo "== verl-ext warmup: a new model imitates a scripted reader, under all four memory rules and with room to spare."
echo "   It learns to search, to answer and to write summaries. Nothing tells it when a summary is needed."
verl-ext warmup "$tasks"/memory_{full,window,rewrite,stack,short,long}.yaml --steps "$warmup_steps" --batch-size 8 \
    --episodes $((warmup_steps * 4 / 5)) --rope-theta 10000 --out before

echo "== lm_eval: four questions at once, in a context too small for their four searches"
score before

echo "== verl: GRPO on other questions with that budget, under the pop mask"
"$root/scripts/local-ray" python -m verl.trainer.main_ppo +ext=agentic_rag "ext.tasks=['$task']" \
    ext.device=cpu ext.max_turns=null ext.max_tokens=null \
    actor_rollout_ref.model.path=before actor_rollout_ref.actor.optim.lr=2e-4 actor_rollout_ref.actor.use_kl_loss=false \
    data.train_batch_size=4 actor_rollout_ref.rollout.n=8 "trainer.total_training_steps=${RL_STEPS:-8}" \
    trainer.val_before_train=false trainer.test_freq=-1 trainer.save_freq=100 trainer.default_local_dir=run

echo "== verl-ext export, and lm_eval again"
verl-ext export run --out after
score after

ragen-tasks report scores
python "$root/examples/demo_summary.py"
