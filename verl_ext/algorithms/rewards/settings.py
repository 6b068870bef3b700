"""The settings under `ext.rewards`."""

from typing import Annotated, Literal

import httpx
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from ragen_tasks.errors import suggest
from ragen_tasks.settings.keys import Settings
from ragen_tasks.utils.secrets import refuse_secrets

BUILT_IN = ("format", "retrieval", "memory")
LOCAL_JUDGES = ("lexical", "cross_encoder", "rouge_l")


class CustomReward(Settings):
    function: str  # an import path
    weight: NonNegativeFloat


class RewardSettings(Settings):
    # A reward of weight 0 is not computed.
    format: NonNegativeFloat
    retrieval: NonNegativeFloat
    memory: NonNegativeFloat
    custom: dict[Annotated[str, Field(pattern=r"^\w+$")], CustomReward]
    limit: PositiveFloat  # under `paper`, the budget B
    scheme: Literal["levelled", "paper"] = "levelled"
    mask_backtracked: bool = False  # what a backtrack removed gets no part of the outcome's advantage
    idle_costs: bool = True

    judge: str
    judge_model: str | None
    judge_timeout: PositiveFloat
    judge_concurrency: PositiveInt
    judge_max_tokens: PositiveInt

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each kind that is in use."""
        weights = {kind: getattr(self, kind) for kind in BUILT_IN} | {k: own.weight for k, own in self.custom.items()}
        return {kind: weight for kind, weight in weights.items() if weight}

    @property
    def needs_judge(self) -> bool:
        return bool(self.retrieval or self.memory)

    @property
    def has_papers_judge(self) -> bool:
        """Whether the judge is shown what the paper's is. The two other local judges have cases of their own."""
        return self.judge == "rouge_l" or (self.scheme == "paper" and self.judge not in LOCAL_JUDGES)

    @field_validator("judge", mode="before")
    @classmethod
    def _name_or_url(cls, judge: object) -> object:
        if judge in LOCAL_JUDGES:
            return judge
        try:
            url = httpx.URL(str(judge))
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError(
                "give the URL of an OpenAI-compatible API, such as http://localhost:8000/v1, or a local judge. "
                + suggest(str(judge), LOCAL_JUDGES)
            )
        refuse_secrets("the address", str(judge))
        return str(judge)

    @model_validator(mode="after")
    def _complete(self) -> "RewardSettings":
        if self.judge not in LOCAL_JUDGES and not self.judge_model:
            raise ValueError(f"set judge_model to the name of a model that {self.judge} serves.")
        if taken := set(self.custom) & set(BUILT_IN):
            raise ValueError(f"custom.{taken.pop()} has the name of a built-in reward. Give it another.")
        return self
