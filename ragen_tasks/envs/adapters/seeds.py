"""Instances that are seeds."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ragen_tasks.envs.games.instances import FIRST_TRAIN_SEED, VALIDATION_SIZE
from ragen_tasks.episode import Instance, Split
from ragen_tasks.settings.keys import Settings

MAX_SEEDS = 1_000_000


class SeedRange(Settings):
    """Consecutive seeds."""

    start: NonNegativeInt
    count: int = Field(ge=1, le=MAX_SEEDS)


class SeedSettings(Settings):
    """The seeds of each split."""

    validation_seeds: list[NonNegativeInt] | SeedRange = SeedRange(start=0, count=VALIDATION_SIZE)
    train_seeds: list[NonNegativeInt] | SeedRange = SeedRange(start=FIRST_TRAIN_SEED, count=4096)

    @field_validator("validation_seeds", "train_seeds", mode="before")
    @classmethod
    def _read_seeds(cls, seeds: Any) -> Any:
        if isinstance(seeds, dict):  # else a fault is reported once for each form that seeds may take
            return SeedRange.parse(seeds, "a range is {start: N, count: N}")
        if not isinstance(seeds, SeedRange) and not (isinstance(seeds, list) and seeds):
            raise ValueError(f"give a list of seeds, or {{start: N, count: N}}, not {seeds!r}")
        return seeds

    @model_validator(mode="after")
    def _keep_seeds_apart(self) -> "SeedSettings":
        train, validation = self.seeds("train"), self.seeds("validation")
        if len(set(validation)) < len(validation) or len(set(train)) < len(train):
            raise ValueError("a seed is listed twice. Raise `rollouts` to play an instance more often")
        if shared := set(train) & set(validation):
            raise ValueError(f"seed {min(shared)} is in both train_seeds and validation_seeds. Keep them apart")
        return self

    def seeds(self, split: Split) -> Sequence[int]:
        """Those of one split."""
        seeds = self.train_seeds if split == "train" else self.validation_seeds
        return range(seeds.start, seeds.start + seeds.count) if isinstance(seeds, SeedRange) else seeds

    def seeded_instances(self, split: Split) -> list[Instance]:
        """An instance for each seed."""
        return [{"id": str(seed), "seed": seed} for seed in self.seeds(split)]
