"""The settings under `ext.rewards`."""

from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from ragen_tasks.errors import suggest
from ragen_tasks.remote.judge import JudgeSettings
from ragen_tasks.settings.keys import Settings, Trait, key

BUILT_IN = ("format", "retrieval", "memory")
LocalJudgeName = Literal["lexical", "cross_encoder", "rouge_l"]


class CustomReward(Settings):
    function: str  # `file.py:function`, or an import path
    weight: NonNegativeFloat


class RewardSettings(Settings):
    # A reward of weight 0 is not computed.
    format: NonNegativeFloat = 0.0
    retrieval: NonNegativeFloat = 0.0
    memory: NonNegativeFloat = 0.0
    custom: dict[Annotated[str, Field(pattern=r"^\w+$")], CustomReward] = key("Your own", Trait.CODE, default={})
    limit: PositiveFloat = 0.5  # under `paper`, the budget B
    scheme: Literal["levelled", "paper"] = "levelled"
    mask_backtracked: bool = False  # what a backtrack removed gets no part of the outcome's advantage
    idle_costs: bool = True
    judge: LocalJudgeName | JudgeSettings = "lexical"
    reranker: str = "cross-encoder/ms-marco-MiniLM-L6-v2"  # the model of `cross_encoder`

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
        return self.judge == "rouge_l" or (self.scheme == "paper" and isinstance(self.judge, JudgeSettings))

    @field_validator("judge", mode="before")
    @classmethod
    def _name_or_server(cls, judge: object) -> object:
        if isinstance(judge, dict):
            return JudgeSettings.parse(judge)
        if judge not in get_args(LocalJudgeName):
            raise ValueError(
                "give an OpenAI-compatible API, as {url: http://localhost:8000/v1, model: NAME}, or a local judge. "
                + suggest(str(judge), get_args(LocalJudgeName))
            )
        return judge

    @model_validator(mode="after")
    def _take_effect(self) -> "RewardSettings":
        if self.judge != "cross_encoder" and self.reranker != type(self).model_fields["reranker"].default:
            raise ValueError("reranker is for judge=cross_encoder. Set that, or remove it.")
        if taken := set(self.custom) & set(BUILT_IN):
            raise ValueError(f"custom.{taken.pop()} has the name of a built-in reward. Give it another.")
        return self
