"""A question task: its questions, and what those are searched in."""

import logging
from collections.abc import Collection, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from ragen_tasks.data.documents import is_documents
from ragen_tasks.data.questions import hub
from ragen_tasks.data.questions.columns import USUAL_COLUMNS, ColumnSettings
from ragen_tasks.data.questions.doubts import SETTLING
from ragen_tasks.data.questions.question import Question, joined
from ragen_tasks.data.questions.reading import read_question_file
from ragen_tasks.data.text import named_encoding
from ragen_tasks.envs.qa import baselines, reader
from ragen_tasks.envs.qa.environment import FindPassages, QuestionEnvironment
from ragen_tasks.envs.qa.judge import JudgeOutcome
from ragen_tasks.envs.qa.searcher import Searcher
from ragen_tasks.envs.qa.teacher import QuestionTeacher
from ragen_tasks.envs.qa.worlds import make_world, unrelated
from ragen_tasks.episode import Baseline, Bounds, Episode, Instance, Split, Task
from ragen_tasks.episode.outcome import Outcome
from ragen_tasks.episode.parts import memory_class
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.migrations.indexes import recorded_cutting
from ragen_tasks.retrieval import BM25Retriever, HttpRetriever, RetrieverError
from ragen_tasks.retrieval.corpus import Corpus, document_corpus, open_corpus, pooled_corpus
from ragen_tasks.retrieval.local import LocalRetriever, check_size, open_local
from ragen_tasks.utils.threads import run_blocking

if TYPE_CHECKING:
    from ragen_tasks.envs.qa.spec import RagSpec

logger = logging.getLogger(__name__)

_HOW_TO_GET_A_CORPUS = (
    "Set env.corpus (in verl, ext.env.corpus) to a folder of documents or a table of passages, or env.retriever "
    "to the URL of a retrieval server. Published scores use wiki-18, the hub's data set PeterJinGo/wiki-18-corpus; "
    "docs/reference/retrieval.md has the commands to fetch, index and serve it."
)


class RagTask(Task["RagSpec"]):
    """Questions over a corpus, or synthetic ones with a corpus each.

    Reading questions opens their retriever, so that its errors show, and its index is built, before any episode. A
    process that only plays instances opens it for the first episode.
    """

    environment_class = QuestionEnvironment

    def __init__(self, spec: "RagSpec") -> None:
        super().__init__(spec)
        self._env = spec.env
        self._pools: dict[str, LocalRetriever] = {}
        self._read: dict[str, Any] = {}
        self._searched: dict[str, Any] = {}
        self._searcher = Searcher(spec.env.top_k)

    def instances(self, split: Split) -> list[Instance]:
        env, name = self._env, self.spec.task
        if self.spec.is_self_contained() and not (split == "train" and env.hub_train_questions):
            return [question.as_instance() for question in self._worlds(split)]
        if path := env.train_questions if split == "train" else env.questions:
            return self.read_instances(path)
        if on_the_hub := env.hub_train_questions if split == "train" else env.hub_questions:
            # The column settings are for the user's own files, if there are any. A built-in task's layout is known.
            columns = USUAL_COLUMNS if env.questions or env.train_questions else env
            is_known = (env.hub_questions or "").startswith(tuple(hub.REVISIONS))
            settled = SETTLING if is_known else self.spec.settled_doubts()
            return self._instances(hub.download(on_the_hub), columns, settled)
        if split == "train":
            raise InputError(f"{name} has no training questions. Set data.train_files or env.train_questions.")
        raise InputError(f"{name} has no questions to evaluate on. Set env.questions to a file of them.")

    def read_instances(self, path: Path) -> list[Instance]:
        return self._instances(path, self._env, self.spec.settled_doubts())

    def _instances(self, path: Path, columns: ColumnSettings, settled: Collection[str]) -> list[Instance]:
        env = self._env
        with named_encoding(self.spec.encoding):
            file = read_question_file(path, columns, settled)
            questions = [replace(own, row=own.row or {}) for own in _of_source(file.questions, env.source, path)]
            self._read = {"normalization": self.spec.normalization_of(questions[0]), "questions_skipped": file.skipped}
            if env.mode != "no_retrieval" and (env.corpus or env.remote):
                self._searched = self._checked_server() if env.remote else self._shared.describe()
            elif env.mode != "no_retrieval":
                questions = self._with_pool(questions, path)
        return [question.as_instance() for question in (self._joined(questions, path) if env.objectives else questions)]

    def _with_pool(self, questions: list[Question], path: Path) -> list[Question]:
        pool = str(path.absolute())
        self._searched = self._pool(pool).describe()
        texts = [passage.text for question in questions for passage in question.supporting]
        if missing := texts.count(""):
            raise InputError(
                f"{path} lacks {missing} of its {len(texts)} supporting passages, so its own passages are a poor "
                "corpus. Set env.corpus: to a fuller one, or to this file to search it all the same."
            )
        return [replace(question, pool=pool) for question in questions]

    def _joined(self, questions: list[Question], path: Path) -> list[Question]:
        sizes = self._env.group_sizes
        if not (groups := list(_in_groups(questions, sizes))):
            raise InputError(f"{path} has {len(questions)} questions, and env.objectives joins {sizes[0]}. Lower it.")
        if left_over := len(questions) - sum(len(group.objectives) for group in groups):
            logger.warning("The last %d questions of %s are too few to join, and are left out.", left_over, path)
        self._read["questions_left_over"] = left_over
        return groups

    def new_environment(self, instance: Instance, rollout: int) -> QuestionEnvironment:
        question = Question.of(instance)
        return self.environment_class(self.spec, question, self.search_for(question))

    def new_outcome(self) -> Outcome | None:
        return self._judge or super().new_outcome()

    def prepare(self, cache: MutableMapping[str, str] | None) -> None:
        if self._judge:
            run_blocking(self._judge.prepare(cache))

    @cached_property
    def _judge(self) -> JudgeOutcome | None:
        return JudgeOutcome(self.spec.judge) if self.spec.judge else None

    def search_for(self, question: Question) -> FindPassages | None:
        """The search over a question's corpus. None in a task without retrieval."""
        if self._env.mode == "no_retrieval":
            return None
        if question.is_synthetic:
            return partial(self._searcher.search, BM25Retriever(question.passages, self._env.bm25_terms))
        return partial(self._searcher.search, self._pool(question.pool) if question.pool else self._shared)

    def teacher(self, episode: Episode, instance: Instance, rng: Random, mistakes: float) -> Iterator[str]:
        question = Question.of(instance)
        if self._env.teacher == "solver":
            return QuestionTeacher(episode, question, rng, mistakes).replies()
        if not question.is_synthetic:
            raise InputError(f"{self.spec.task}: the reader plays only synthetic questions. Set env.teacher to solver.")
        if self.spec.format != "tags":
            raise InputError(f"{self.spec.task}: the reader needs `format: tags`. Set env.teacher to solver.")
        return reader.replies(episode, memory_class(self.spec).needs_notes, rng, mistakes)

    def grade(self, instance: Instance) -> str | None:
        return f"n{len(Question.of(instance).parts)}" if len(set(self._env.group_sizes)) > 1 else None

    def bounds(self, instances: Sequence[Instance]) -> list[Bounds]:
        if self.spec.outcome not in ("em", "f1"):  # the bounds are on exact matches, and success is then another thing
            return super().bounds(instances)
        return [baselines.bounds(self, Question.of(instance)) for instance in instances]

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        return baselines.baselines(self, [Question.of(instance) for instance in instances])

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

    def _worlds(self, split: Split) -> list[Question]:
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
        return [joined(unrelated(worlds, objectives)) for objectives in islice(cycle(env.group_sizes), size)]

    @cached_property
    def _shared(self) -> HttpRetriever | LocalRetriever:
        env = self._env
        if env.remote:
            return HttpRetriever(env.retriever, env.timeout)
        if env.corpus is None:
            raise InputError(f"{self.spec.task} has no corpus to search. {_HOW_TO_GET_A_CORPUS}")
        check_size(env.corpus, env)
        with named_encoding(self.spec.encoding):
            return self._open(open_corpus(env.corpus, env.passage_chars, env.index))

    def _open(self, corpus: Corpus) -> LocalRetriever:
        """On a published task the corpus decides BM25's terms, so that an English one ranks as published."""
        env = self._env
        is_decided = env.retriever != "bm25" or env.bm25_terms or env.hub_questions
        return open_local(corpus, env if is_decided else env.model_copy(update={"bm25_terms": "any_script"}))

    def _pool(self, questions: str) -> LocalRetriever:
        if questions not in self._pools:
            try:
                with named_encoding(self.spec.encoding):
                    corpus = pooled_corpus(Path(questions), self._env)
            except InputError as error:
                raise InputError(f"{self.spec.task} has no corpus to search: {error} {_HOW_TO_GET_A_CORPUS}") from None
            self._pools[questions] = self._open(corpus)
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


def _of_source(questions: list[Question], source: str | None, path: Path) -> list[Question]:
    """One data set's questions. A file that names no data set holds one, and verl's files prefix the names."""
    sources = {question.source for question in questions if question.source}
    if source is None or not sources:
        return questions
    chosen = [question for question in questions if question.source in (source, f"searchR1_{source}")]
    if not chosen:
        raise InputError(
            f"{path} has no question whose data_source is {source!r} (env.source). {suggest(source, sources)}"
        )
    return chosen


def _in_groups(questions: Sequence[Question], sizes: Sequence[int]) -> Iterator[Question]:
    """Consecutive questions joined, as many at a time as `sizes` say in turn. A remainder is left out."""
    remaining = iter(questions)
    for size in cycle(sizes):
        if len(group := list(islice(remaining, size))) < size:
            return
        yield joined(group)


def _digest(path: Path, passage_chars: int | None) -> str:
    """Of a corpus whose documents are cut as a server cut its own."""
    return (document_corpus(path, recorded_cutting(passage_chars)) if is_documents(path) else open_corpus(path)).digest
