"""The process rewards of finished episodes."""

import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from numbers import Real
from pkgutil import resolve_name

from cachetools import LRUCache

from ragen_tasks.episode import Instance, Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Passage
from ragen_tasks.settings.layers import file_of
from ragen_tasks.user_code.loading import load_object
from verl_ext.algorithms.advantages import ProcessRewards
from verl_ext.algorithms.rewards import paper
from verl_ext.algorithms.rewards.actions import Claim, claims
from verl_ext.algorithms.rewards.cases import Case, Judge, PaperSearch, RewardError, SearchCase
from verl_ext.algorithms.rewards.llm import LLMJudge
from verl_ext.algorithms.rewards.local import LexicalJudge
from verl_ext.algorithms.rewards.settings import RewardSettings
from verl_ext.watchdog import run_watched

#: A user's reward: for each turn a number from 0 to 1, or None where it does not apply.
RewardFunction = Callable[[Transcript, Instance], Sequence[float | None]]


def open_judge(settings: RewardSettings) -> Judge:
    if settings.judge == "lexical":
        return LexicalJudge()
    if settings.judge == "rouge_l":
        return paper.RougeJudge()
    if settings.judge == "cross_encoder":
        from verl_ext.algorithms.rewards.cross_encoder import DEFAULT_MODEL, CrossEncoderJudge  # needs torch

        return CrossEncoderJudge(settings.judge_model or DEFAULT_MODEL)
    return LLMJudge(settings)


class Scorer:
    """Rates many episodes in one call to the judge, and remembers its ratings."""

    def __init__(self, settings: RewardSettings, hang_seconds: float = 120) -> None:
        self._hang_seconds = hang_seconds
        self._kinds = set(settings.weights)
        self._is_papers_format = settings.scheme == "paper"
        self._claims_of = paper.claims if settings.has_papers_judge else claims
        self._judge = open_judge(settings) if settings.needs_judge else None
        self._custom = {kind: _load(kind, own.function) for kind, own in settings.custom.items() if own.weight}
        self._cache: LRUCache[Case, float] = LRUCache(maxsize=4096)

    def check_judge(self) -> None:
        """Have one search rated, so that a wrong URL, model or key stops the run before it starts."""
        question, found = "Where is Oslo?", (Passage("Oslo", "Oslo is the capital of Norway."),)
        is_papers = self._claims_of is paper.claims
        case = PaperSearch(question, "Oslo", found) if is_papers else SearchCase(question, (), (), "Oslo", found)
        if self._judge and isinstance(error := self._rate([case])[case], RewardError):
            raise InputError(f"{error}\nCheck ext.rewards.judge, ext.rewards.judge_model and JUDGE_API_KEY.")

    def score(self, plays: Sequence[tuple[Transcript, Instance]]) -> list[ProcessRewards | RewardError]:
        """For each episode its rewards, or the reason why it has none."""
        claimed = [self._claims(*play) for play in plays]
        ratings = self._rate([c for own in claimed for kind in own.values() for c in kind if isinstance(c, Case)])

        def settle(claim: Claim) -> float | None:
            rating = ratings[claim] if isinstance(claim, Case) else claim
            if isinstance(rating, RewardError):
                raise RewardError(str(rating))
            return rating

        results: list[ProcessRewards | RewardError] = []
        outputs = {
            kind: run_watched([partial(_call, function, *play) for play in plays], self._hang_seconds)
            for kind, function in self._custom.items()
        }
        for i, ((transcript, _), own) in enumerate(zip(plays, claimed, strict=True)):
            try:
                custom = {kind: _checked(kind, output[i], transcript) for kind, output in outputs.items()}
                results.append({kind: list(map(settle, values)) for kind, values in own.items()} | custom)
            except RewardError as error:
                results.append(error)
        return results

    def _claims(self, transcript: Transcript, instance: Instance) -> dict[str, list[Claim]]:
        every = self._claims_of(transcript, instance) if self._judge else {}
        every["format"] = [
            paper.format_reward(turn) if self._is_papers_format else float(turn.well_formed)
            for turn in transcript.turns
        ]
        return {kind: values for kind, values in every.items() if kind in self._kinds}

    def _rate(self, cases: Sequence[Case]) -> dict[Case, float | RewardError]:
        ratings: dict[Case, float | RewardError] = {case: self._cache[case] for case in cases if case in self._cache}
        if self._judge and (new := list(dict.fromkeys(case for case in cases if case not in ratings))):
            for case, rating in zip(new, self._judge.rate(new), strict=True):
                if not isinstance(rating, RewardError):
                    if math.isfinite(rating):
                        self._cache[case] = rating
                    else:
                        rating = RewardError(f"The judge gave the rating {rating}.")
                ratings[case] = rating
        return ratings


def _load(kind: str, path: str) -> RewardFunction:
    try:
        function = load_object(path, f"ext.rewards.custom.{kind}.function") if file_of(path) else resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"ext.rewards.custom.{kind}.function: cannot import {path!r} ({error}). "
            "Write it as file.py:function, or as package.module.function with the package on PYTHONPATH."
        ) from None
    if not callable(function):
        raise InputError(f"ext.rewards.custom.{kind}.function: {path!r} is not a function. Add the function's name.")
    try:
        inspect.signature(function).bind("transcript", "instance")
    except TypeError as error:
        raise InputError(f"ext.rewards.custom.{kind}.function must take (transcript, instance): {error}.") from None
    return function


def _call(function: RewardFunction, transcript: Transcript, instance: Instance) -> list[float | None]:
    return list(function(transcript.model_copy(deep=True), instance))


def _checked(kind: str, output: Future[list[float | None]], transcript: Transcript) -> list[float | None]:
    try:
        values = output.result()
    except Exception as error:
        raise RewardError(f"ext.rewards.custom.{kind} gave no list: {type(error).__name__}: {error}") from error
    valid = all(value is None or (isinstance(value, Real) and 0 <= float(value) <= 1) for value in values)
    if not valid or len(values) != len(transcript.turns):
        raise RewardError(
            f"ext.rewards.custom.{kind} must give each turn a number from 0 to 1, or None. "
            f"For {len(transcript.turns)} turns it gave {values!r}."
        )
    return [None if value is None else float(value) for value in values]
