"""The keys of a task of kind `agentic_rag`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, model_validator

from ragen_tasks.data.questions.columns import ColumnSettings
from ragen_tasks.data.questions.question import Question
from ragen_tasks.data.text import Encoding
from ragen_tasks.envs.qa.scores import Normalization
from ragen_tasks.envs.qa.task import RagTask
from ragen_tasks.episode import Instance, Task
from ragen_tasks.episode.formats.search_r1 import SearchR1Format
from ragen_tasks.episode.parts import format_class
from ragen_tasks.migrations.question_tasks import earlier_task
from ragen_tasks.remote.judge import JudgeSettings
from ragen_tasks.retrieval import RetrieverSettings
from ragen_tasks.settings.keys import Trait, key
from ragen_tasks.settings.spec import counted
from ragen_tasks.spec import TaskSpec

MAX_OBJECTIVES = 256
#: Each may map tasks' names to files, so that one setting serves all the tasks of a group or a mix.
_BY_TASK = ("questions", "train_questions")
_A_DATA_SET = Trait.PATH, Trait.RESUMABLE

_HopCount = Annotated[int, Field(ge=1, le=4)]
_GroupSize = Annotated[int, Field(ge=1, le=MAX_OBJECTIVES)]
_GroupSizes = _GroupSize | Annotated[list[_GroupSize], Field(min_length=1)]
_HubFile = Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+(@[\w.-]+)?/.+$")]  # OWNER/DATASET[@REVISION]/FILE


class RagEnv(RetrieverSettings, ColumnSettings):
    """The keys under `env`."""

    questions: Path | None = key("[Your file](files.md#questions) for evaluation", *_A_DATA_SET, default=None)
    train_questions: Path | None = key("Your file for training", *_A_DATA_SET, default=None)
    hub_questions: _HubFile | None = key("Played when there are no `questions`", Trait.RESUMABLE, default=None)
    hub_train_questions: _HubFile | None = key("Likewise for `train_questions`", Trait.UNRANKED, default=None)
    source: str | None = key("Of a file with a `data_source` column, play only this data set", default=None)
    normalization: Normalization | None = key("`squad` or `strict`; see [Metrics](#metrics)", default=None)
    objectives: _GroupSizes | None = key("[Join this many questions](memory.md) into one instance", default=None)

    top_k: int = key("Passages that a search returns, at most 20", default=3, ge=1, le=20)
    max_result_chars: int = key("Size of a result. The longest passages are truncated first", default=1500, ge=100)
    mode: Literal["agent", "plain_rag", "no_retrieval"] = key("Or [a baseline](#baselines)", default="agent")

    # Synthetic questions are played when no questions and no corpus are named.
    seed: int = key("Of the [synthetic questions](#synthetic-qa), which all further keys concern", default=0)
    hops: list[_HopCount] = key("How many relations they follow, in turn", default=[1, 2, 3, 4], min_length=1)
    distractors: int = key("Passages beside each hop's fact", default=4, ge=0, le=1000)
    dead_end_rate: float = key("How often a fact offers a false name too", default=0.25, ge=0, le=1)
    names: int | None = key("Draw all names from a list of so many, for a tiny tokenizer", default=None, ge=1, le=10**5)
    train_size: PositiveInt = key("How many are trained on", Trait.UNRANKED, default=8192)
    validation_size: PositiveInt = key("How many are evaluated on", Trait.RESUMABLE, default=256)
    teacher: Literal["solver", "reader"] = key("Or [`reader`](memory.md), for SFT", Trait.UNRANKED, default="solver")

    @model_validator(mode="after")
    def _cut_a_corpus(self) -> "RagEnv":
        if self.passage_chars and not self.corpus:
            raise ValueError("`passage_chars` cuts the documents of `corpus`, and there is none. Remove it.")
        return self

    @model_validator(mode="after")
    def _have_enough_names(self) -> "RagEnv":
        needed = 2 * max(self.group_sizes, default=1) * (1 + max(self.hops) * (2 + 2 * self.distractors))
        if self.names is not None and self.names < needed:
            raise ValueError(f"names: {self.names} are too few to keep these worlds apart. Set it to {needed} or more")
        return self

    @property
    def group_sizes(self) -> list[int]:
        """`objectives` as a list, which is empty if questions are asked singly."""
        return [self.objectives] if isinstance(self.objectives, int) else self.objectives or []


class RagSpec(TaskSpec):
    """A question task's keys. Unless it is a baseline, its memory is the stack."""

    about = "The model searches passages to answer synthetic multi-hop questions. Success is an exact match."
    loss_label = "Wrong answer"
    bound_labels = ("guessing from the question", "a scripted reader")
    built_in_outcomes = ("em", "f1", "contains", "judge")

    env: RagEnv
    outcome: str = "em"
    judge: JudgeSettings | None = key("The model behind `outcome: judge`", default=None)
    encoding: Encoding | None = key("Of [questions and documents](files.md) that are not UTF-8", default=None)
    step_timeout: float | None = Field(None, gt=0, le=10**6)  # a retriever has a time limit of its own, `env.timeout`

    def open(self) -> RagTask:
        return RagTask(self)

    def open_version(self, version: int) -> Task:
        return earlier_task(self, version) or super().open_version(version)

    @property
    def is_search_r1(self) -> bool:
        """Whether passages are shown as Search-R1 shows them: in full, up to a number of tokens."""
        return issubclass(format_class(self), SearchR1Format)

    @model_validator(mode="before")
    @classmethod
    def _take_own_files(cls, keys: Any) -> Any:
        if not isinstance(keys, Mapping) or not isinstance(keys.get("env"), Mapping):
            return keys
        env, task = dict(keys["env"]), keys.get("task")
        for name in _BY_TASK:
            if isinstance(files := env.get(name), Mapping):
                if task not in files:
                    raise ValueError(f"env.{name} has files for {list(files)}. Add {task}, with null for its usual one")
                env[name] = files[task]
        return {**keys, "env": env}

    @classmethod
    def default_memory(cls, keys: Mapping[str, Any]) -> str:
        is_agent = dict(keys.get("env") or {}).get("mode", "agent") == "agent"
        return "stack" if is_agent and keys.get("format") != "search_r1" else "full"

    @model_validator(mode="after")
    def _take_effect(self) -> "RagSpec":
        if self.outcome == "judge" and self.judge is None:
            raise ValueError("`outcome: judge` needs `judge: {url: http://localhost:8000/v1, model: NAME}`")
        if self.outcome != "judge" and self.judge:
            raise ValueError(f"`judge` is for `outcome: judge`, and outcome is {self.outcome}. Remove one of them")
        if self.outcome == "judge" and self.env.objectives:
            raise ValueError("the judge grades one answer, and env.objectives asks for several. Remove one of them")
        if self.instructions and self.prompt == "short" and self.prompt_template is None:
            raise ValueError("`prompt: short` shows no `instructions`. Remove one of them")
        return self

    @model_validator(mode="after")
    def _fit_results_to_the_format(self) -> "RagSpec":
        env = self.env
        if not self.is_search_r1:
            if (needed := env.top_k * (env.passage_chars or 0)) > env.max_result_chars:
                raise ValueError(
                    f"`top_k` passages of `passage_chars` need `max_result_chars` over {needed}. Raise it."
                )
        elif env.max_result_chars != RagEnv.model_fields["max_result_chars"].default:
            raise ValueError("`format: search_r1` counts tokens. For env.max_result_chars, set max_observation_tokens")
        elif self.memory != "full" or self.without_actions:
            raise ValueError("`format: search_r1` has no memory actions, and every turn stays. Set `memory: full`")
        return self

    @classmethod
    def difficulty(cls, instance: Instance) -> tuple[int, str] | None:
        if objectives := instance.get("objectives"):
            return len(objectives), counted(len(objectives), "objective")
        path = instance.get("path")  # of a synthetic question
        return (len(path), counted(len(path), "hop")) if isinstance(path, list) else None

    def is_self_contained(self) -> bool:
        env = self.env
        return not (env.questions or env.train_questions or env.hub_questions or env.corpus or env.remote)

    def normalization_of(self, question: Question) -> Normalization:
        """SQuAD's for a published task, also on a local copy of its file, and for synthetic questions. Else strict."""
        return self.env.normalization or ("squad" if self.env.hub_questions or question.is_synthetic else "strict")

    def settled_doubts(self) -> Collection[str]:
        """The settings that a question file need not be asked for, since the task leaves no doubt."""
        takes_whole = self.outcome == "judge" or self.outcome_function or self.env.hub_questions  # or is published
        whole_answers = ["answer_separator"] if takes_whole else []
        shown = ["question_column"] if "row" in (self.prompt_template or "") else []
        own = ["answer_column"] if self.outcome_function else []
        return [*whole_answers, *shown, *own]

    def brings_validation_set(self) -> bool:
        return bool(self.env.questions or self.env.hub_questions)
