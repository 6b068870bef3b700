"""The process rewards of finished episodes."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

from cachetools import LRUCache

from ragen_tasks.episode import Instance, Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Passage
from ragen_tasks.user_code.lanes import TookTooLong
from ragen_tasks.user_code.loading import load_function
from ragen_tasks.user_code.runner import Runner
from ragen_tasks.utils.threads import run_blocking
from verl_ext.algorithms.advantages import ProcessRewards
from verl_ext.algorithms.rewards import paper
from verl_ext.algorithms.rewards.actions import Claim, claims
from verl_ext.algorithms.rewards.cases import Case, Judge, PaperSearch, RewardError, SearchCase
from verl_ext.algorithms.rewards.llm import LLMJudge
from verl_ext.algorithms.rewards.local import LexicalJudge
from verl_ext.algorithms.rewards.settings import RewardSettings

#: After so many calls of a user's reward in a row have hung, the rest of their batch is not tried.
MAX_HANGS_IN_A_ROW = 3


def open_judge(settings: RewardSettings) -> Judge:
    if settings.judge == "lexical":
        return LexicalJudge()
    if settings.judge == "rouge_l":
        return paper.RougeJudge()
    if settings.judge == "cross_encoder":
        from verl_ext.algorithms.rewards.cross_encoder import CrossEncoderJudge  # needs torch

        return CrossEncoderJudge(settings.reranker)
    return LLMJudge(settings.judge)


class Scorer:
    """Rates many episodes in one call to the judge, and remembers its ratings."""

    def __init__(self, settings: RewardSettings, hang_seconds: float = 120) -> None:
        self._kinds = set(settings.weights)
        self._is_papers_format = settings.scheme == "paper"
        self._claims_of = paper.claims if settings.has_papers_judge else claims
        self._judge = open_judge(settings) if settings.needs_judge else None
        self._custom = {
            kind: _OwnReward(kind, own.function, hang_seconds) for kind, own in settings.custom.items() if own.weight
        }
        self._cache: LRUCache[Case, float] = LRUCache(maxsize=4096)

    def check_judge(self) -> None:
        """Have one search rated, so that a wrong URL, model or key stops the run before it starts."""
        question, found = "Where is Oslo?", (Passage("Oslo", "Oslo is the capital of Norway."),)
        is_papers = self._claims_of is paper.claims
        case = PaperSearch(question, "Oslo", found) if is_papers else SearchCase(question, (), (), "Oslo", found)
        if self._judge and isinstance(error := self._rate([case])[case], RewardError):
            raise InputError(f"{error}\nCheck ext.rewards.judge and JUDGE_API_KEY.")

    def score(self, plays: Sequence[tuple[Transcript, Instance]]) -> list[ProcessRewards | RewardError]:
        """For each episode its rewards, or the reason why it has none."""
        claimed = [self._claims(*play) for play in plays]
        ratings = self._rate([c for own in claimed for kind in own.values() for c in kind if isinstance(c, Case)])

        earned: list[dict[str, Any]] = [
            {kind: [ratings[c] if isinstance(c, Case) else c for c in values] for kind, values in own.items()}
            for own in claimed
        ]
        for kind, reward in self._custom.items():
            for own, values in zip(earned, reward.rate(plays), strict=True):
                own[kind] = values
        return [_first_error(own) or own for own in earned]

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


def _first_error(rewards: dict[str, Any]) -> RewardError | None:
    return next((value for values in rewards.values() for value in values if isinstance(value, RewardError)), None)


class _OwnReward:
    """A user's function gives each turn a number from 0 to 1, or None where it does not apply."""

    def __init__(self, kind: str, path: str, hang_seconds: float) -> None:
        self._name = f"ext.rewards.custom.{kind}"
        reference = path if ":" in path else ":".join(path.rsplit(".", 1))
        self._function = load_function(reference, f"{self._name}.function", "transcript", "instance")
        self._runner = Runner(self._name, hang_seconds)

    def rate(self, plays: Sequence[tuple[Transcript, Instance]]) -> list[Sequence[float | RewardError | None]]:
        """For each episode its values, or only the error. Calls take turns, so they need not be safe for threads."""
        results: list[Sequence[float | RewardError | None]] = []
        hangs = 0
        for transcript, instance in plays:
            if hangs < MAX_HANGS_IN_A_ROW:
                try:
                    values, hangs = run_blocking(self._runner.call(partial(self._values, transcript, instance))), 0
                except TookTooLong as error:
                    values, hangs = [RewardError(f"{self._name} {error} (ext.hang_seconds)")], hangs + 1
                except Exception as error:
                    values, hangs = [RewardError(f"{self._name} failed: {type(error).__name__}: {error}")], 0
            results.append(values)
        return results

    def _values(self, transcript: Transcript, instance: Instance) -> list[float | None]:
        values = list(self._function(transcript.model_copy(deep=True), instance))
        valid = all(value is None or (isinstance(value, Real) and 0 <= float(value) <= 1) for value in values)
        if not valid or len(values) != len(transcript.turns):
            raise ValueError(
                "it must give each turn a number from 0 to 1, or None. "
                f"For {len(transcript.turns)} turns it gave {values!r}."
            )
        return [None if value is None else float(value) for value in values]
