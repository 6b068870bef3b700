"""A question task: its questions, and what those are searched in."""

import logging
from collections.abc import Collection, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any

from ragen_tasks.data.documents import folder_corpus, is_documents
from ragen_tasks.data.questions import hub
from ragen_tasks.data.questions.columns import ColumnSettings
from ragen_tasks.data.questions.doubts import SETTLING
from ragen_tasks.data.questions.reading import USUAL_COLUMNS, open_corpus, pooled_corpus, read_question_file
from ragen_tasks.data.text import named_encoding
from ragen_tasks.envs.qa import baselines, reader
from ragen_tasks.envs.qa.environment import QuestionEnvironment, Search
from ragen_tasks.envs.qa.judge import JudgeOutcome
from ragen_tasks.envs.qa.objectives import in_groups, joined
from ragen_tasks.envs.qa.searcher import Searcher
from ragen_tasks.envs.qa.settings import RagSettings
from ragen_tasks.envs.qa.teacher import QuestionTeacher
from ragen_tasks.envs.qa.worlds import make_world
from ragen_tasks.episode import Baseline, Bounds, Episode, Instance, Split, Task
from ragen_tasks.episode.outcome import Outcome
from ragen_tasks.episode.parts import memory_class
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.retrieval import (
    BM25Retriever,
    HttpRetriever,
    LocalRetriever,
    Passage,
    Retriever,
    RetrieverError,
    RetrieverSettings,
    open_local,
)
from ragen_tasks.retrieval.local import check_size
from ragen_tasks.utils.threads import run_blocking

logger = logging.getLogger(__name__)

_HOW_TO_GET_A_CORPUS = (
    "Set env.corpus (in verl, ext.env.corpus) to a folder of documents or a table of passages, or env.retriever "
    "to the URL of a retrieval server. Published scores use wiki-18, the hub's data set PeterJinGo/wiki-18-corpus; "
    "docs/reference/retrieval.md has the commands to fetch, index and serve it."
)


class RagTask(Task[RagSettings]):
    """Questions over a corpus, or synthetic ones with a corpus each.

    Reading questions opens their retriever, so that its errors show, and its index is built, before any episode. A
    process that only plays instances opens it for the first episode.
    """

    def __init__(self, spec: RagSettings) -> None:
        super().__init__(spec)
        self._env = spec.env
        self._pools: dict[str, LocalRetriever] = {}
        self._read: dict[str, Any] = {}
        self._searched: dict[str, Any] = {}
        self._searcher = Searcher(spec.env.top_k)

    def instances(self, split: Split) -> list[Instance]:
        env, name = self._env, self.spec.task
        if split == "train" and env.train_questions:
            return self.read_instances(env.train_questions)
        if split == "train" and env.hub_train_questions:
            return self._instances(hub.download(env.hub_train_questions), self._hub_columns, self._hub_settled)
        if self.spec.is_self_contained():
            return self._worlds(split)
        if split == "train":
            raise InputError(f"{name} has no training questions. Set data.train_files or env.train_questions.")
        if env.questions:
            return self.read_instances(env.questions)
        if env.hub_questions:
            return self._instances(hub.download(env.hub_questions), self._hub_columns, self._hub_settled)
        raise InputError(f"{name} has no questions to evaluate on. Set env.questions to a file of them.")

    def read_instances(self, path: Path) -> list[Instance]:
        return self._instances(path, self._env, self.spec.settled_doubts())

    @property
    def _hub_columns(self) -> ColumnSettings:
        """The column settings are for the user's own files, where the task names any."""
        return USUAL_COLUMNS if self._env.questions or self._env.train_questions else self._env

    @property
    def _hub_settled(self) -> Collection[str]:
        """The layouts of the built-in tasks' files are known."""
        is_known = (self._env.hub_questions or "").startswith(tuple(hub.REVISIONS))
        return SETTLING if is_known else self.spec.settled_doubts()

    def _instances(self, path: Path, columns: ColumnSettings, settled: Collection[str]) -> list[Instance]:
        with named_encoding(self.spec.encoding):
            questions, sizes = self._questions(path, columns, settled), self._env.group_sizes
        if not sizes:
            return questions
        instances: list[Instance] = [{"row": {}} | instance for instance in in_groups(questions, sizes)]
        if not instances:
            raise InputError(f"{path} has {len(questions)} questions, and env.objectives joins {sizes[0]}. Lower it.")
        if left_over := len(questions) - sum(len(instance["objectives"]) for instance in instances):
            logger.warning("The last %d questions of %s are too few to join, and are left out.", left_over, path)
        self._read["questions_left_over"] = left_over
        return instances

    def _questions(self, path: Path, columns: ColumnSettings, settled: Collection[str]) -> list[Instance]:
        env = self._env
        file = read_question_file(path, columns, settled)
        chosen = _of_source(file.questions, env.source, path)
        questions: list[Instance] = [{"row": {}} | question for question in chosen]
        self._read = {"normalization": self.spec.normalization_of(questions[0]), "questions_skipped": file.skipped}
        if env.mode == "no_retrieval":
            return questions
        if env.corpus or env.remote:
            self._searched = self._checked_server() if env.remote else self._shared.describe()
        else:
            self._searched = self._pool(str(path.absolute())).describe()
            questions = [question | {"pool": str(path.absolute())} for question in questions]
            texts = [text for question in questions for _, text in question.get("supporting", ())]
            if missing := texts.count(""):
                raise InputError(
                    f"{path} lacks {missing} of its {len(texts)} supporting passages, so its own passages are a poor "
                    "corpus. Set env.corpus: to a fuller one, or to this file to search it all the same."
                )
        return questions

    def new_environment(self, instance: Instance, rollout: int) -> QuestionEnvironment:
        return QuestionEnvironment(self.spec, instance, self.search_for(instance))

    def new_outcome(self) -> Outcome | None:
        return self._judge or super().new_outcome()

    def prepare(self, cache: MutableMapping[str, str] | None) -> None:
        if self._judge:
            run_blocking(self._judge.prepare(cache))

    @cached_property
    def _judge(self) -> JudgeOutcome | None:
        return JudgeOutcome(self.spec.judge) if self.spec.judge else None

    def search_for(self, instance: Instance) -> Search | None:
        """The search over an instance's corpus. None in a task without retrieval."""
        if self._env.mode == "no_retrieval":
            return None
        return partial(self._searcher.search, self._retriever_of(instance))

    def teacher(self, episode: Episode, instance: Instance, rng: Random, mistakes: float) -> Iterator[str]:
        if self._env.teacher == "solver":
            return QuestionTeacher(episode, instance, rng, mistakes).replies()
        if "passages" not in instance:
            raise InputError(f"{self.spec.task}: the reader plays only synthetic questions. Set env.teacher to solver.")
        if self.spec.format != "tags":
            raise InputError(f"{self.spec.task}: the reader needs `format: tags`. Set env.teacher to solver.")
        return reader.replies(episode, memory_class(self.spec).needs_notes, rng, mistakes)

    def grade(self, instance: Instance) -> str | None:
        return f"n{len(instance['objectives'])}" if len(set(self._env.group_sizes)) > 1 else None

    def bounds(self, instances: Sequence[Instance]) -> list[Bounds]:
        if self.spec.outcome not in ("em", "f1"):  # the bounds are on exact matches, and success is then another thing
            return super().bounds(instances)
        return [baselines.bounds(self, instance) for instance in instances]

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        return baselines.baselines(self, instances)

    def resources(self) -> dict[str, Any]:
        """How the questions that were read last are scored, and what they are searched in."""
        if self._env.mode == "no_retrieval":
            return {"mode": self._env.mode, "corpus": None, "retriever": None, "top_k": 0, **self._read}
        return {"mode": self._env.mode, **self._searched, "top_k": self._env.top_k, **self._read}

    @contextmanager
    def sharing(self) -> Iterator[dict[str, Any]]:
        """Serve `env.corpus` on a private socket. A URL or a question's own passages need none."""
        if self._env.corpus and self._env.mode != "no_retrieval" and isinstance(self._shared, LocalRetriever):
            from ragen_tasks.retrieval.server import serving

            with serving(self._shared) as url:
                yield {"retriever": url}
        else:
            yield {}

    def _worlds(self, split: Split) -> list[Instance]:
        env = self._env
        if env.retriever != "bm25":
            raise InputError(
                f"{self.spec.task} searches its made-up worlds with bm25. For {env.retriever}, set env.questions "
                "(in verl, data.train_files) and env.corpus."
            )
        if idle := [key for key in (*ColumnSettings.model_fields, "source") if getattr(env, key)]:
            raise InputError(f"env.{idle[0]} is for a question file, and there is none. Set env.questions.")
        self._read = {"normalization": env.normalization or "squad"}
        self._searched = {"corpus": {"name": "a made-up world for each question"}, "retriever": {"name": "bm25"}}
        worlds = (
            make_world(f"{split}-{env.seed}-{i}", hops, env.distractors, env.dead_end_rate, env.names)
            for i, hops in enumerate(cycle(env.hops))
        )
        size = env.train_size if split == "train" else env.validation_size
        if not env.group_sizes:
            return list(islice(worlds, size))
        return [joined(_unrelated(worlds, objectives)) for objectives in islice(cycle(env.group_sizes), size)]

    def _retriever_of(self, instance: Instance) -> Retriever:
        if "passages" in instance:
            return BM25Retriever([Passage(*passage) for passage in instance["passages"]], self._env.bm25_terms)
        return self._pool(instance["pool"]) if "pool" in instance else self._shared

    @cached_property
    def _shared(self) -> HttpRetriever | LocalRetriever:
        env = self._env
        if env.remote:
            return HttpRetriever(env.retriever, env.timeout)
        if env.corpus is None:
            raise InputError(f"{self.spec.task} has no corpus to search. {_HOW_TO_GET_A_CORPUS}")
        check_size(env.corpus, env)
        with named_encoding(self.spec.encoding):
            return open_local(open_corpus(env.corpus, env.passage_chars, env.index), self._retriever_settings)

    @property
    def _retriever_settings(self) -> RetrieverSettings:
        """On a published task the corpus decides BM25's terms, so that an English one ranks as it always has."""
        env = self._env
        if env.retriever != "bm25" or env.bm25_terms or env.hub_questions:
            return env
        return env.model_copy(update={"bm25_terms": "any_script"})

    def _pool(self, questions: str) -> LocalRetriever:
        if questions not in self._pools:
            try:
                with named_encoding(self.spec.encoding):
                    corpus = pooled_corpus(Path(questions), self._env)
            except InputError as error:
                raise InputError(f"{self.spec.task} has no corpus to search: {error} {_HOW_TO_GET_A_CORPUS}") from None
            self._pools[questions] = open_local(corpus, self._retriever_settings)
        return self._pools[questions]

    def _checked_server(self) -> dict[str, Any]:
        """What the server searches, once it has answered a query. It alone decides that, so `corpus` must agree."""
        env = self._env
        try:
            self._shared.search(["capital of France"], env.top_k)
        except RetrieverError as error:
            raise InputError(f"{error} Start it (`verl-ext serve CORPUS`), or correct env.retriever.") from None
        served = self._shared.describe()
        if env.corpus and "digest" not in served["corpus"]:
            raise InputError(f"The server at {env.retriever} searches a corpus of its own. Remove env.corpus.")
        if env.corpus and served["corpus"]["digest"] != _digest(env.corpus, served["corpus"].get("passage_chars")):
            raise InputError(
                f"The server at {env.retriever} searches {served['corpus']['name']}, which has other passages than "
                f"env.corpus ({env.corpus}). Remove env.corpus, or serve that."
            )
        return served


def _of_source(questions: list[Instance], source: str | None, path: Path) -> list[Instance]:
    """One data set's questions. A file that names no data set holds one, and verl's files prefix the names."""
    sources = {question["source"] for question in questions if "source" in question}
    if source is None or not sources:
        return questions
    chosen = [question for question in questions if question.get("source") in (source, f"searchR1_{source}")]
    if not chosen:
        raise InputError(
            f"{path} has no question whose data_source is {source!r} (env.source). {suggest(source, sources)}"
        )
    return chosen


def _digest(corpus: Path, passage_chars: int | None) -> str:
    """Of a corpus whose documents are cut as a server cut its own."""
    return (folder_corpus(corpus, passage_chars) if is_documents(corpus) else open_corpus(corpus)).digest


def _unrelated(worlds: Iterator[Instance], number: int) -> list[Instance]:
    """The next worlds, less any in which a question's path leads through a name that another of them uses."""
    chosen: list[Instance] = []
    all_titles: set[str] = set()
    all_visited: set[str] = set()
    while len(chosen) < number:
        world = next(worlds)
        titles = {title for title, _ in world["passages"]}
        visited = {hop[role] for hop in world["path"] for role in ("subject", "target", "dead_end") if hop[role]}
        if visited.isdisjoint(all_titles | all_visited) and titles.isdisjoint(all_visited):
            chosen.append(world)
            all_titles |= titles
            all_visited |= visited
    return chosen
