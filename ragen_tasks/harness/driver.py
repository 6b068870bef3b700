"""Playing the episodes of an evaluation on an lm-eval model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import lm_eval.utils
from lm_eval.api.model import LM

from ragen_tasks.collapse import SAMPLES, PlayedTurn, collapse_metrics
from ragen_tasks.episode import Episode, Message, Policy, Reply, StopReason, Transcript, rollout
from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.episode.room import estimate_tokens
from ragen_tasks.episode.transcript import ToolSchema
from ragen_tasks.harness import secrecy
from ragen_tasks.harness.backends import Backend, Call
from ragen_tasks.harness.backends.api import ApiBackend
from ragen_tasks.harness.backends.base import from_all_ranks
from ragen_tasks.harness.cache import PendingCall
from ragen_tasks.harness.preflight import advise_on_length, prepare
from ragen_tasks.harness.run import REQUEST_TYPE, EpisodeRequest, Run
from ragen_tasks.harness.schedules import InRounds, OneByOne, Schedule
from ragen_tasks.harness.summary import MANY_TASKS, announce, task_lines
from ragen_tasks.harness.table import make_table
from ragen_tasks.harness.watch import Watch, logger
from ragen_tasks.metrics import TokenTotals, standardised
from ragen_tasks.user_code.blame import ENOUGH_EPISODES
from ragen_tasks.user_code.processes import ending_cleanly
from ragen_tasks.utils.seeds import derive_seed
from ragen_tasks.utils.threads import gather, run_blocking

#: An API gets so many open episodes for each request that it may have in flight, so that slow steps leave it work.
OPEN_PER_REQUEST = 4
#: If so many episodes make no native call, the server is asked whether it shows the tools at all.
_CALLLESS_EPISODES = 8


class _Play(Policy):
    """One request's episode, and the model as its policy."""

    def __init__(self, request: EpisodeRequest, place: int, backend: Backend, schedule: Schedule, watch: Watch) -> None:
        self.request, self.episode = request, request.episode()
        self.context_limit = backend.context_limit + backend.example_tokens
        self.takes_options = isinstance(backend, ApiBackend) and backend.takes_options
        self.calls = 0
        self.sampled: list[tuple[list[int], list[int]]] = []  # prompts and replies, for `grad_norm`
        self.played: list[PlayedTurn] = []  # for `collapse`
        self._place, self._backend, self._schedule, self._watch = place, backend, schedule, watch

    def encode(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> Prompt:
        return self._backend.encode(messages, tools)

    def example_tokens(self, examples: Sequence[Message]) -> int:
        return self._backend.example_tokens

    def as_history(self, reply: str, needs_reasoning: bool) -> str:
        return self._backend.as_history(reply, needs_reasoning)

    def first_tokens(self, text: str, count: int) -> str:
        return self._backend.first_tokens(text, count)

    async def reply(self, prompt: Prompt, episode: Episode) -> Reply:
        so_far = episode.transcript
        number = len(so_far.turns) if prompt.key is None else None
        seed = derive_seed(self.request.run.seed, so_far.instance, so_far.rollout, prompt.key or number)
        call = Call(prompt.text, prompt.ids, seed, prompt.tools, episode.format.stops, prompt.options, prompt.prefill)
        reply = await self._schedule.ask(PendingCall(self._place, so_far, number, call))
        self.calls += 1
        if reply.prompt_tokens is None and prompt.ids is None and not (reply.failure or reply.overflow):
            self._watch.counts["estimated"] += 1
            reply = reply._replace(overflow=self._backend.overflows(estimate_tokens(prompt.messages, prompt.tools)))
        if self.request.run.spec.grad_norm:
            self.sampled.append((prompt.ids or [], reply.ids or []))
        if self.request.run.spec.collapse:
            self.played.append(PlayedTurn(prompt.ids or [], reply.text))
        return reply


def play_episodes(lm: LM, requests: list[EpisodeRequest]) -> list[str]:
    """Answer each request with its transcript. A request that repeats, as padding between ranks, is played once."""
    with ending_cleanly():
        return _play_runs(lm, requests)


def _play_runs(lm: LM, requests: list[EpisodeRequest]) -> list[str]:
    by_run: dict[Run, list[EpisodeRequest]] = defaultdict(list)
    for request in {id(request): request for request in requests}.values():
        by_run[request.run].append(request)
    backends = {run: prepare(lm, run, len(own)) for run, own in by_run.items()}  # refuse before anything is paid for
    secrecy.mask_in_results(lm)  # once the backends know the keys
    advise_on_length(lm, {run: len(own) for run, own in by_run.items()})
    transcripts: dict[int, str] = {}
    totals, summary = TokenTotals(), list[str]()
    for run, own in by_run.items():
        plays = _play_all(run, backends[run], own)
        _conclude(run, backends[run], plays)
        totals += _count_tokens(run, lm, plays)
        summary += task_lines(run, lm, _transcripts_by_instance(plays), is_brief=len(by_run) > MANY_TASKS)
        transcripts |= {id(play.request): play.episode.transcript.model_dump_json() for play in plays}
    if lm.rank == 0:
        announce(summary, totals)
    return [transcripts[id(request)] for request in requests]


# The evaluator calls the model's method that is named by a request's type, and has no other seam for many turns.
setattr(LM, REQUEST_TYPE, play_episodes)
# Nor can a task say how its results are printed. The command imports this name after its task manager, and so after us.
lm_eval.utils.make_table = make_table


def _play_all(run: Run, backend: Backend, requests: Sequence[EpisodeRequest]) -> list[_Play]:
    usual = len(requests)
    if isinstance(backend, ApiBackend):  # a server with one slot keeps a prefix only while the same episode goes on
        usual = 1 if backend.concurrency == 1 else OPEN_PER_REQUEST * backend.concurrency
    callers = min(run.task.open_episodes or usual, run.spec.max_open_envs or usual, len(requests))
    watch = Watch(run, backend, len(requests))
    if isinstance(backend, ApiBackend):
        schedule: Schedule = OneByOne(backend, watch)
    else:
        schedule = InRounds(backend, watch, None if run.spec.agent else callers)
    waiting, plays, ended = enumerate(requests), [], []

    async def play_one_after_another() -> None:
        for place, request in waiting:
            play = _Play(request, place, backend, schedule, watch)
            plays.append(play)
            transcript = await rollout(play.episode, play)
            request.arguments = (transcript.prompt, run.gen_kwargs)  # lm-eval logs and hashes it
            watch.ended(transcript, play.calls)
            ended.append(transcript)
            if len(ended) == min(_CALLLESS_EPISODES, max(len(requests), ENOUGH_EPISODES)):
                await _check_tools_are_shown(backend, watch, ended)
        schedule.leave()

    with watch.bar:
        run_blocking(gather(play_one_after_another() for _ in range(callers)))
        schedule.finish()
    run.task.check_for_bugs()
    watch.sum_up(_transcripts_by_instance(plays))
    return plays


async def _check_tools_are_shown(backend: Backend, watch: Watch, episodes: Sequence[Transcript]) -> None:
    """llama.cpp leaves them out where the chat template has no place for them."""
    if not isinstance(backend, ApiBackend) or any(turn.written_calls for own in episodes for turn in own.turns):
        return
    first = next((own for own in episodes if own.tool_schemas and own.turns and not own.turns[0].agent_call), None)
    if (
        first
        and watch.checks_server
        and await backend.drops_tools(backend.call(first.context(0), 0, first.tool_schemas))
    ):
        watch.distrust(
            "the server does not show the model its tools. Use a chat template that does, or `format: tags`."
        )


def _by_instance(plays: Sequence[_Play]) -> list[list[_Play]]:
    groups: dict[int, list[_Play]] = defaultdict(list)
    for play in plays:
        groups[play.request.doc_id].append(play)
    return list(groups.values())


def _transcripts_by_instance(plays: Sequence[_Play]) -> list[list[Transcript]]:
    return [[play.episode.transcript for play in group] for group in _by_instance(plays)]


def _count_tokens(run: Run, lm: LM, plays: Sequence[_Play]) -> TokenTotals:
    own = TokenTotals.of(play.episode.transcript for play in plays)
    totals = sum(from_all_ranks(lm, own), TokenTotals())
    run.record["tokens"] = asdict(totals)
    return totals


def _conclude(run: Run, backend: Backend, plays: Sequence[_Play]) -> None:
    """Work out what needs the model or all ranks, neither of which lm-eval gives a task when it asks for scores."""
    groups = _by_instance(plays)
    if run.is_scored and not run.spec.agent:  # a floor is played by scripted replies
        run.task.encode = plays[0].encode if plays else None
        run.find_bounds([group[0].request.instance for group in groups])
    if any(turn.entropy is not None for play in plays for turn in play.episode.transcript.turns):
        run.record["token_entropy_method"] = backend.entropy_method
    if run.spec.grad_norm and run.spec.rollouts > 1:
        run.of_the_task["grad_norm"] = _grad_norm(run, backend, groups)
    if run.spec.collapse:
        run.of_the_task |= _collapse(run, backend, groups)
    if backend.lm.world_size > 1:  # lm-eval crashes on a metric that one rank lacks altogether
        own = {name for group in groups for name in run.scores([play.episode.transcript for play in group])}
        names = from_all_ranks(backend.lm, own)
        run.left_out = set.union(*names) - set.intersection(*names)
        if run.left_out:
            logger.warning("%s: left out, since a rank has no value for them: %s", run.spec.task, sorted(run.left_out))


def _grad_norm(run: Run, backend: Backend, groups: Sequence[Sequence[_Play]]) -> float:
    from ragen_tasks.harness.gradient import Sample, grad_norm

    samples = []
    for group in groups:
        scored = [play for play in group if play.episode.transcript.stop_reason is not StopReason.FAILED]
        advantages = standardised([play.episode.transcript.score for play in scored])
        samples += [Sample(*ids, gain) for play, gain in zip(scored, advantages, strict=True) for ids in play.sampled]
    return grad_norm(backend.lm, samples, run.spec.temperature)


def _collapse(run: Run, backend: Backend, groups: Sequence[Sequence[_Play]]) -> dict[str, float]:
    """Every rank scores the same sample of all ranks' episodes."""
    from ragen_tasks.harness.trees import cross_log_probs

    lm, own = backend.lm, {group[0].request.doc_id: [play.played for play in group] for group in groups}
    played = dict(sorted(item for of_rank in from_all_ranks(lm, own) for item in of_rank.items()))
    score = partial(cross_log_probs, lm.model, temperature=run.spec.temperature or 1.0)
    metrics = collapse_metrics(list(played.values()), lm.tokenizer, score, SAMPLES, run.seed or 0)
    if not metrics and lm.rank == 0:
        logger.warning(
            "%s: collapse is left out, since the model reasoned after fewer than two prompts.", run.spec.task
        )
    return metrics
