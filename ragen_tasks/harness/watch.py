"""Telling the user how a run goes, and stopping one whose score would mislead."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

from tqdm import tqdm

from ragen_tasks.episode import StopReason, Transcript
from ragen_tasks.episode.transcript import failures_in_words
from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.harness.backends import Backend, Reply
from ragen_tasks.harness.backends.api import ApiBackend
from ragen_tasks.harness.backends.base import from_all_ranks
from ragen_tasks.harness.run import Run
from ragen_tasks.remote.completions import DROPPED
from ragen_tasks.results.marks import ADVICE, GRAVE, episode_signs, group_signs, marks
from ragen_tasks.spec import shipped_tasks

logger = logging.getLogger("lm_eval.ragen")  # under lm-eval's handler and --verbosity

MANY_CUT, ENOUGH_REPLIES = 0.2, 16
HOPELESS_CALLS = 10  # a run ends if so many fail before one is answered


class Watch:
    """Follows one task's episodes on one rank."""

    def __init__(self, run: Run, backend: Backend, episodes: int) -> None:
        self._run, self._spec, self._backend, self._episodes = run, (spec := run.spec), backend, episodes
        self.checks_server, self._has_own_temperature = spec.check_server, "temperature" in run.record["departures"]
        self._ends: Counter[StopReason | None] = Counter()
        self._replies = self._cut = self._failed_calls = 0
        self._warned_of_cuts = False
        self._failed: list[Transcript] = []
        self._needed = spec.max_context_tokens + backend.example_tokens
        self._imposed: dict[str, str] = {}
        self._server_context: str | None = None  # the first sign that the server's context is the smaller one
        self.counts = Counter[str]()  # the signs of `marks`, and the calls that were "cached" or "estimated"
        self.bar = tqdm(desc=spec.task, total=episodes * spec.max_turns, unit="call", disable=backend.lm.rank != 0)

    def replied(self, reply: Reply, is_cached: bool = False) -> None:
        self.bar.update()
        if reply.server_context:
            self.distrust(
                f"the server's context is smaller than the task's {self._needed} tokens: "
                f"{reply.server_context}. Give the server that many for each request, or lower max_context_tokens."
            )
        if self._has_own_temperature and (reply.imposed or {}).get("temperature") == DROPPED:
            raise InputError(f"{self._spec.task}: the server takes no temperature. Remove the one that you set.")
        self._imposed |= reply.imposed or {}
        self._server_context = self._server_context or reply.server_context
        self.counts["cached"] += is_cached
        if reply.failure:
            self._failed_calls += 1
            if self._failed_calls >= HOPELESS_CALLS and not self._replies:
                raise ServerError(f"{self._spec.task}: the first {HOPELESS_CALLS} calls failed: {reply.failure}")
            return
        self._replies += 1
        self._cut += bool(reply.cut)
        if self._replies >= ENOUGH_REPLIES:
            self._warn_of_cuts()

    def distrust(self, finding: str) -> None:
        """Stop, since the server does not play the task as it is, unless the user has said to go on."""
        if self.checks_server:
            raise ServerError(f"{self._spec.task}: {finding} To score it as it is, set `check_server: false`.")

    def ended(self, episode: Transcript, calls: int) -> None:
        self.counts.update(signs := episode_signs(episode, self._spec.max_tokens))
        found = marks(signs, 0, self._spec.max_tokens)
        for mark in (mark for mark in GRAVE if mark in found):
            self.distrust(f"{found[mark]}, at instance {episode.instance!r}. {ADVICE[mark]}")
        limit, is_api = self._backend.context_limit, isinstance(self._backend, ApiBackend)
        if is_api and episode.stop_reason is StopReason.CONTEXT_OVERFLOW and limit < self._spec.max_context_tokens:
            self.distrust(
                f"an episode outgrew the backend's {limit} tokens, which are fewer than the task allows. Set "
                f"max_length={self._needed + 1} in --model_args."
            )
        self.bar.total -= self._spec.max_turns - calls
        self._ends[episode.stop_reason] += 1
        if episode.stop_reason is StopReason.FAILED:
            self._failed.append(episode)
        if self._ends[StopReason.FAILED] > self._spec.max_failed_share * self._episodes:
            raise ServerError(
                f"{self._spec.task}: {self._ends[StopReason.FAILED]} of {self._episodes} episodes failed, more than "
                f"max_failed_share ({self._spec.max_failed_share:.0%}). With --use_cache, finished calls are kept for "
                f"the next run.\n{failures_in_words(self._failed)}"
            )

    def sum_up(self, groups: Iterable[Sequence[Transcript]]) -> None:
        """Warn of what lowered the score, and record what all ranks saw, given each instance's rollouts."""
        spec, limit = self._spec, self._backend.context_limit
        self._warn_of_cuts()
        if overflows := self._ends[StopReason.CONTEXT_OVERFLOW]:
            setting = "max_context_tokens" if limit == spec.max_context_tokens else "max_length in --model_args"
            logger.warning(
                "%s: %d of %d episodes outgrew the context of %d tokens, or the server's own, and are unsuccessful. "
                "To allow more, raise %s. Or choose another `memory`, which keeps less.",
                *(spec.task, overflows, self._episodes, limit, setting),
            )
        if failed := self._ends[StopReason.FAILED]:
            logger.warning(
                "%s: %d of %d episodes met an infrastructure error and are left out of the scores.\n%s",
                *(spec.task, failed, self._episodes, failures_in_words(self._failed)),
            )
        self._record(sum(map(group_signs, groups), self.counts))

    def _record(self, own: Counter[str]) -> None:
        run, spec, lm = self._run, self._spec, self._backend.lm
        counted, imposed, contexts = zip(*from_all_ranks(lm, (own, self._imposed, self._server_context)), strict=True)
        counts, warnings = sum(counted, Counter[str]()), []
        for name, change in sorted({pair for of_rank in imposed for pair in of_rank.items()}):
            run.depart(f"imposed.{name}", None, change)
            warnings.append(f"{name} was {change}, which the results record as imposed by the backend.")
        if evidence := next(filter(None, contexts), None):
            run.depart("server_context", spec.max_context_tokens, evidence)
        run.record["marks"] = marks(counts, spec.temperature, spec.max_tokens)
        run.record["cached_calls"] = counts["cached"]
        run.record["context_tokens"] = "estimated" if counts["estimated"] else "counted"
        warnings += [f"{words}. {ADVICE[name]}" for name, words in run.record["marks"].items()]
        for warning in warnings if lm.rank == 0 else ():
            logger.warning("%s: %s", spec.task, warning)

    def _warn_of_cuts(self) -> None:
        if self._warned_of_cuts or self._cut <= MANY_CUT * self._replies:
            return
        self._warned_of_cuts = True
        spec = self._spec
        long_forms = [name for name in (f"{spec.task}_long", f"ragen_{spec.kind}_long") if name in shipped_tasks()]
        logger.warning(
            "%s: %d of the first %d replies were truncated at %d tokens, which lowers the score. "
            "For a reasoning model, %s.",
            *(spec.task, self._cut, self._replies, spec.max_tokens),
            f"use the task {long_forms[0]}"
            if long_forms and not spec.task.endswith("_long")
            else "raise max_tokens and max_context_tokens",
        )
