"""A tiny model under each memory rule, trained on up to 4 joined questions and tested on up to 8."""

from dataclasses import replace
from itertools import product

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


def recipe(seed: int) -> str:
    return (
        "+ext=agentic_rag actor_rollout_ref.actor.use_kl_loss=false actor_rollout_ref.actor.optim.lr=2e-4 "
        "data.train_batch_size=4 actor_rollout_ref.rollout.n=8 trainer.total_training_steps=12 trainer.save_freq=100 "
        f"data.seed={seed} actor_rollout_ref.rollout.seed={seed}"
    )


def trained(variant: str, seed: int) -> Train:
    return Train(f"tight/{seed}/{variant}", "memory_tight", tight_start(seed), f"{recipe(seed)} {VARIANTS[variant]}")


def tested_tight(variant: str | None, seed: int) -> Score:
    """With no variant, the start itself. Replies are sampled, since greedy play saturates."""
    model: Stage = trained(variant, seed) if variant else tight_start(seed)
    return Score(f"tight/{seed}/{variant or 'start'}-test", "memory_tight", model, settings=SAMPLED)


def in_mode(mode: str, seed: int) -> Train:
    """All from one start. The teacher is that start after synchronous RL, and its student gets no reward."""
    teachers = (in_mode("sync", 0),) if mode == "teacher" else ()
    return Train(f"modes/{seed}/{mode}", "memory_tight", MODES_START, f"{recipe(seed)} {MODES[mode]}", needs=teachers)


def tested_mode(model: Stage) -> Score:
    return Score(f"{model.name}-test", "memory_tight", model, settings=SAMPLED)


MODES_START = replace(tight_start(0), name="modes/start")
MODES = {
    "sync": "",
    "async": "trainer.v1.trainer_mode=colocate_async",
    "teacher": "distillation.enabled=true distillation.teacher_models.teacher_model.model_path=modes/0/sync/model "
    "distillation.distillation_loss.use_task_rewards=false ext.rejection.rule=none",
}

STAGES: list[Stage] = [MODES_START, tested_mode(MODES_START)]
for mode, seed in [*product(("sync", "async"), SEEDS), ("teacher", 0)]:
    STAGES += [in_mode(mode, seed), tested_mode(in_mode(mode, seed))]
for seed in SEEDS:
    STAGES += [shared_start(seed), *(stage(rule, seed) for rule in RULES for stage in (taught, tested))]
for seed in SEEDS:
    STAGES += [tight_start(seed), tested_tight(None, seed)]
    STAGES += [stage(name, seed) for name in VARIANTS for stage in (trained, tested_tight)]
