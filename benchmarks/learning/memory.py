"""A tiny model under each memory rule, trained on up to 4 joined questions and tested on up to 8."""

from stages import Score, Stage, Train, Warmup

RULES = ("full", "window", "rewrite", "stack")
SEEDS = (0, 1, 2)
SIZES = (2, 4, 6, 8)
SAMPLED = {"temperature": 1, "rollouts": 4}
GAPS = "--position-gaps 0.06"

#: What the ablations add to the command of RL on `memory_tight`.
VARIANTS = {
    "default": "",
    "no-process-rewards": "ext.rewards.format=0 ext.rewards.retrieval=0 ext.rewards.memory=0",
    "no-rejection": "ext.rejection.rule=none",
    "paper-rejection": "ext.rejection.rule=paper",
    "mask-off": "ext.pop_mask=off",
}


def tight_start(seed: int) -> Warmup:
    """A new model that has seen the reader play under every rule. Its prompt never says which rule holds."""
    tasks = " ".join(f"memory_{name}" for name in (*RULES, "short", "long"))
    options = f"--steps 1000 --batch-size 8 --episodes 800 --rope-theta 10000 --seed {seed}"
    return Warmup(f"tight/{seed}/start", tasks, options)


def shared_start(seed: int) -> Warmup:
    """A new model that has seen each rule equally often."""
    options = f"--steps 1600 --batch-size 8 --episodes 2000 --rope-theta 1000000 {GAPS} --seed {seed}"
    return Warmup(f"memory/{seed}/start", " ".join(f"memory_{rule}" for rule in RULES), options)


def taught(rule: str, seed: int) -> Warmup:
    options = f"--steps 700 --batch-size 8 --optimizer muon --lr 2e-3 {GAPS} --seed {seed}"
    return Warmup(f"memory/{seed}/{rule}", f"memory_{rule}", options, shared_start(seed))


def tested(rule: str, seed: int) -> Score:
    """Settings were chosen on the questions of `env.seed: 1`."""
    settings = {"env": {"objectives": list(SIZES), "validation_size": 32 * len(SIZES)}}
    return Score(f"memory/{seed}/{rule}-test", f"memory_{rule}", taught(rule, seed), "em", settings)


def trained(variant: str, seed: int) -> Train:
    overrides = (
        "+ext=agentic_rag actor_rollout_ref.actor.use_kl_loss=false actor_rollout_ref.actor.optim.lr=2e-4 "
        "data.train_batch_size=4 actor_rollout_ref.rollout.n=8 trainer.total_training_steps=12 trainer.save_freq=100 "
        f"data.seed={seed} actor_rollout_ref.rollout.seed={seed} {VARIANTS[variant]}"
    )
    return Train(f"tight/{seed}/{variant}", "memory_tight", tight_start(seed), overrides)


def tested_tight(variant: str | None, seed: int) -> Score:
    """With no variant, the start itself. Replies are sampled, since greedy play saturates."""
    model: Stage = trained(variant, seed) if variant else tight_start(seed)
    return Score(f"tight/{seed}/{variant or 'start'}-test", "memory_tight", model, settings=SAMPLED)


STAGES: list[Stage] = []
for seed in SEEDS:
    STAGES += [shared_start(seed), *(stage(rule, seed) for rule in RULES for stage in (taught, tested))]
for seed in SEEDS:
    STAGES += [tight_start(seed), tested_tight(None, seed)]
    STAGES += [stage(name, seed) for name in VARIANTS for stage in (trained, tested_tight)]
