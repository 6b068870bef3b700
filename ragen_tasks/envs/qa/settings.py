"""The keys under `env` in a task of kind `agentic_rag`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ragen_tasks.envs.qa.stack import POPS, Action, PopRule
from ragen_tasks.retrieval import RetrieverSettings

HubFile = Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+/.+$")]  # OWNER/DATASET/FILE


class RagEnv(RetrieverSettings):
    questions: Path | None = None
    hub_questions: HubFile | None = None  # played when there are no `questions`
    hub_train_questions: HubFile | None = None

    top_k: int = Field(3, ge=1, le=20)
    max_result_chars: int = Field(1500, ge=100)
    mode: Literal["agent", "plain_rag", "no_retrieval"] = "agent"
    memory_actions: bool = True
    pop_rule: PopRule = "stretch"
    outcome: Literal["em", "f1"] = "em"

    # The made-up worlds, which are played when no questions and no corpus are named.
    seed: int = 0
    hops: list[Annotated[int, Field(ge=1, le=4)]] = Field([1, 2, 3, 4], min_length=1)
    distractors: NonNegativeInt = Field(4, le=1000)
    dead_end_rate: float = Field(0.25, ge=0, le=1)
    train_size: PositiveInt = 8192
    validation_size: PositiveInt = 256

    @property
    def actions(self) -> list[Action]:
        """Those that the model may take."""
        if self.mode != "agent":
            return [Action.THINK, Action.CONCLUSION]
        return [action for action in Action if self.memory_actions or action not in POPS]
