"""RAGEN-2's rules for ending a run that has collapsed."""

from collections.abc import Mapping
from statistics import fmean

from pydantic import BaseModel

FIRST_STEPS, COLLAPSED_SHARE, COLLAPSED_STEPS = 10, 0.1, 10
EMPTY_STEPS = 5
LOW_SUCCESS, LOW_VALIDATIONS = 0.01, 5


class EarlyStopping(BaseModel):
    """What the rules need of earlier steps. Checkpoints hold it."""

    first_stds: list[float] = []
    collapsed_steps: int = 0  # each count is of those in a row
    empty_steps: int = 0
    low_validations: dict[str, int] = {}  # by metric

    def after_step(self, metrics: Mapping[str, float]) -> str | None:
        """Why training should end, if it should."""
        if (std := metrics.get("ext/reward_std")) is None:  # one rollout an instance has none
            return None
        self.empty_steps = 0 if metrics["ext/outcome_spread_fraction"] else self.empty_steps + 1
        if len(self.first_stds) < FIRST_STEPS:
            self.first_stds.append(std)
        else:
            self.collapsed_steps = self.collapsed_steps + 1 if std < COLLAPSED_SHARE * fmean(self.first_stds) else 0
        if self.empty_steps >= EMPTY_STEPS:
            return f"for {self.empty_steps} steps, no instance's rollouts have differed in their outcome"
        if self.collapsed_steps >= COLLAPSED_STEPS:
            return (
                f"for {self.collapsed_steps} steps, the rewards' standard deviation has been under "
                f"{COLLAPSED_SHARE:.0%} of its mean over the first {FIRST_STEPS}"
            )
        return None

    def after_validation(self, metrics: Mapping[str, float]) -> str | None:
        """Why training should end, if it should. One task of a mix is enough."""
        for name, value in metrics.items():
            if name.startswith("val/") and name.endswith("/success_rate"):
                self.low_validations[name] = self.low_validations.get(name, 0) + 1 if value < LOW_SUCCESS else 0
        for name, count in self.low_validations.items():
            if count >= LOW_VALIDATIONS:
                return f"{name} has been under {LOW_SUCCESS:.0%} in {count} validations in a row"
        return None
