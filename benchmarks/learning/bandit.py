"""SmolLM2-135M-Instruct on RAGEN's Bandit. The teacher pulls at random, so it teaches only the form of a reply."""

from stages import IN_BF16, SMOLLM2, Score, Stage, Train, Warmup

TASKS = ["ragen_bandit_paper", "ragen_bandit_heldout_paper", "ragen_bandit_heldout_reversed_paper"]

SFT = Warmup("bandit/sft", TASKS[0], "--mistakes 1 --steps 24 --batch-size 8 --lr 1e-4 --bf16", SMOLLM2)
RL = Train(
    "bandit/rl",
    TASKS[0],
    SFT,
    "+ext=starpo algorithm.adv_estimator=grpo ext.rejection.rule=none ext.max_tokens=16 data.train_batch_size=2 "
    "actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.rollout.n=16 "
    f"actor_rollout_ref.actor.entropy_coeff=0 {IN_BF16} "
    "actor_rollout_ref.actor.optim.lr=1e-5 trainer.total_training_steps=30 trainer.save_freq=5",
)


def scored(model: Stage) -> Score:
    return Score(
        f"{model.name}-test", " ".join(TASKS), model, settings={"rollouts": 1}, batch_size=32, dtype="bfloat16"
    )


STAGES = [SFT, RL, scored(RL), scored(SFT)]
