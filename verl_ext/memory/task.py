"""Tasks of kind `agentic_rag`: their settings, questions and retriever."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ragen_tasks.episode import Instance, Split, Task
from ragen_tasks.errors import InputError, Settings
from ragen_tasks.spec import TaskSpec
from verl_ext.memory.episode import RagEpisode
from verl_ext.memory.questions import read_questions
from verl_ext.memory.stack import PopRule
from verl_ext.memory.worlds import make_world
from verl_ext.retrieval import BM25Retriever, Passage, Retriever, read_corpus


class RagEnv(Settings):
    """The keys under `env`."""

    questions: Path | None = None
    corpus: Path | None = None
    retriever: Literal["bm25"] = "bm25"
    top_k: int = Field(3, ge=1, le=20)
    max_result_chars: int = Field(1500, ge=100)
    pop_rule: PopRule = "stretch"

    # The made-up worlds, which are played when there are no `questions` and no `corpus`.
    seed: int = 0
    hops: list[Annotated[int, Field(ge=1, le=4)]] = Field([1, 2, 3, 4], min_length=1)
    distractors: NonNegativeInt = Field(4, le=1000)
    dead_end_rate: float = Field(0.25, ge=0, le=1)
    train_size: PositiveInt = 8192
    validation_size: PositiveInt = 256


class RagSpec(TaskSpec):
    path_keys = ("questions", "corpus")

    env: RagEnv

    def open(self) -> "RagTask":
        return RagTask(self)


class RagTask(Task[RagEpisode]):
    """Users' questions over their corpus, or made-up worlds."""

    def __init__(self, spec: RagSpec) -> None:
        self.spec = spec
        self.max_observation_chars = spec.env.max_result_chars
        self._passages = read_corpus(spec.env.corpus) if spec.env.corpus else None

    def instances(self, split: Split) -> list[Instance]:
        env = self.spec.env
        if env.questions is None and env.corpus is None:
            return [
                make_world(f"{split}-{env.seed}-{i}", env.hops[i % len(env.hops)], env.distractors, env.dead_end_rate)
                for i in range(env.train_size if split == "train" else env.validation_size)
            ]
        if split == "train":
            raise InputError(f"{self.spec.task} has no training questions for your data. Set data.train_files.")
        if env.questions is None:
            raise InputError(f"{self.spec.task} has a corpus but no questions. Set env.questions to a JSONL file.")
        return self.read_instances(env.questions)

    def read_instances(self, path: Path) -> list[Instance]:
        questions = read_questions(path)
        if self._passages is None:
            raise InputError(
                f"The questions in {path} have no corpus to search. "
                "Set env.corpus (in verl, ext.env.corpus) to a JSONL file of passages."
            )
        return questions

    def start(self, instance: Instance, rollout: int) -> RagEpisode:
        own_passages = [Passage(*passage) for passage in instance.get("passages", ())]
        retriever = BM25Retriever(own_passages) if own_passages else self._retriever
        return RagEpisode(self.spec.task, instance, rollout, retriever, self.spec.max_turns, self.spec.env.pop_rule)

    def step(self, episodes: Sequence[RagEpisode], replies: Sequence[str | None]) -> None:
        super().step(episodes, replies)
        searches: dict[Retriever, dict[RagEpisode, str]] = defaultdict(dict)
        for episode in episodes:
            if episode.query is not None:
                searches[episode.retriever][episode] = episode.query
        for retriever, queries in searches.items():
            found = retriever.search(list(queries.values()), self.spec.env.top_k)
            for episode, passages in zip(queries, found, strict=True):
                episode.receive(passages, self.spec.env.max_result_chars)

    @cached_property
    def _retriever(self) -> Retriever:
        if self._passages is None:
            raise InputError(f"{self.spec.task} has no corpus to search. Set env.corpus.")
        return BM25Retriever(self._passages)
