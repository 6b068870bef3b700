#!/usr/bin/env bash
# Both headline commands, at a size that takes minutes on two CPU cores. Results go to outputs/demo.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
model=HuggingFaceTB/SmolLM2-135M-Instruct
mkdir -p "$root/outputs/demo"
cd "$root/outputs/demo"

echo "== lm_eval: two Sokoban boards, two rollouts each"
lm_eval --model hf --model_args "pretrained=$model,dtype=float32" --tasks ragen_sokoban --limit 2 --batch_size 4 \
    --metadata '{"ragen": {"rollouts": 2, "max_tokens": 64}}' --log_samples --output_path eval

echo "== verl: two GRPO steps of the retrieval agent"
"$root/scripts/local-ray" python -m verl.trainer.main_ppo +ext=agentic_rag "actor_rollout_ref.model.path=$model" \
    ext.max_turns=3 ext.max_tokens=24 actor_rollout_ref.rollout.n=2 trainer.total_training_steps=2 \
    trainer.val_before_train=false trainer.save_freq=-1 data.val_max_samples=2
