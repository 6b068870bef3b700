"""A tiny model under each memory rule, trained on up to 4 joined questions and tested on up to 8."""

from itertools import product

from stages import Score, Stage, Train, Warmup

RULES = ("full", "window", "rewrite", "stack")
SEEDS = (0, 1, 2)
SIZES = (2, 4, 8)

#: What the ablations add to the command of RL on `memory_tight`.
VARIANTS = {
    "default": "",
    "no-process-rewards": "ext.rewards.format=0 ext.rewards.retrieval=0 ext.rewards.memory=0",
    "no-rejection": "ext.rejection.rule=none",
    "paper-rejection": "ext.rejection.rule=paper",
    "mask-off": "ext.pop_mask=off",
}


def start(seed: int) -> Warmup:
    """A new model that has seen the reader play under every rule. Its prompt never says which rule holds."""
    tasks = " ".join(f"memory_{name}" for name in (*RULES, "short", "long"))
    options = f"--steps 1000 --batch-size 8 --episodes 800 --rope-theta 10000 --seed {seed}"
    return Warmup(f"memory/{seed}/start", tasks, options)


def taught(rule: str, seed: int) -> Warmup:
    options = f"--steps 100 --batch-size 8 --episodes 400 --optimizer muon --lr 1e-3 --seed {seed}"
    return Warmup(f"memory/{seed}/{rule}", f"memory_{rule}", options, start(seed))


def taught_eight(rule: str, seed: int) -> Warmup:
    """A control, which goes on to train on 4 to 8 questions."""
    options = f"--steps 160 --batch-size 6 --optimizer muon --lr 2e-3 --seed {seed}"
    return Warmup(f"eight/{seed}/{rule}", f"eight_{rule}", options, taught(rule, seed))


def tested(rule: str, model: Warmup) -> Score:
    """Settings were chosen on the questions of `env.seed: 1`."""
    settings = {"env": {"objectives": list(SIZES), "validation_size": 32 * len(SIZES)}}
    return Score(f"{model.name}-test", f"memory_{rule}", model, "em", settings)


def trained(variant: str, seed: int) -> Train:
    overrides = (
        "+ext=agentic_rag actor_rollout_ref.actor.use_kl_loss=false actor_rollout_ref.actor.optim.lr=2e-4 "
        "data.train_batch_size=4 actor_rollout_ref.rollout.n=8 trainer.total_training_steps=8 trainer.save_freq=100 "
        f"data.seed={seed} actor_rollout_ref.rollout.seed={seed} {VARIANTS[variant]}"
    )
    return Train(f"tight/{seed}/{variant}", "memory_tight", start(seed), overrides)


def tested_tight(variant: str | None, seed: int) -> Score:
    """With no variant, the start itself."""
    model: Stage = trained(variant, seed) if variant else start(seed)
    return Score(f"tight/{seed}/{variant or 'start'}-test", "memory_tight", model)


STAGES: list[Stage] = []
for seed in SEEDS:
    STAGES.append(start(seed))
    for teach, rule in product((taught, taught_eight), RULES):
        STAGES += [model := teach(rule, seed), tested(rule, model)]
for seed in SEEDS:
    STAGES += [tested_tight(None, seed), *(stage(name, seed) for name in VARIANTS for stage in (trained, tested_tight))]
