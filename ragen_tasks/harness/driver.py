"""Playing episodes on an lm-eval model, all open ones in one batch a turn."""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

from lm_eval.api.model import LM

from ragen_tasks.episode import Episode, StopReason
from ragen_tasks.harness.backends import Backend, Call, Reply
from ragen_tasks.harness.preflight import prepare
from ragen_tasks.harness.ranks import from_all_ranks
from ragen_tasks.harness.resume import CallCache
from ragen_tasks.harness.run import REQUEST_TYPE, EpisodeRequest, Run
from ragen_tasks.harness.watch import Watch, logger
from ragen_tasks.metrics import standardised
from ragen_tasks.utils.seeds import derive_seed


@dataclass(eq=False)
class _Play:
    """One request being answered."""

    request: EpisodeRequest
    episode: Episode
    calls: int = 0
    sampled: list[tuple[list[int], list[int]]] = field(default_factory=list)  # prompts and replies, for `grad_norm`


def play_episodes(lm: LM, requests: list[EpisodeRequest]) -> list[str]:
    """Answer each request with its transcript. A request that repeats, as padding between ranks, is played once."""
    by_run: dict[Run, list[EpisodeRequest]] = defaultdict(list)
    for request in {id(request): request for request in requests}.values():
        by_run[request.run].append(request)
    backends = {run: prepare(lm, run, len(own)) for run, own in by_run.items()}  # refuse before anything is paid for
    transcripts: dict[int, str] = {}
    for run, own in by_run.items():
        plays = _Driver(run, backends[run], own).play()
        _conclude(run, backends[run], plays)
        transcripts |= {id(play.request): play.episode.transcript.model_dump_json() for play in plays}
    return [transcripts[id(request)] for request in requests]


# The evaluator calls the model's method that is named by a request's type, and has no other seam for many turns.
setattr(LM, REQUEST_TYPE, play_episodes)


class _Driver:
    def __init__(self, run: Run, backend: Backend, requests: Sequence[EpisodeRequest]) -> None:
        self._run, self._backend, self._waiting = run, backend, deque(requests)
        self._cache = CallCache(backend)
        self._watch = Watch(run.spec, backend, len(requests))

    def play(self) -> list[_Play]:
        plays: list[_Play] = []
        live: list[_Play] = []
        room = self._run.task.max_open_episodes or len(self._waiting)
        try:
            while any(from_all_ranks(self._backend.lm, bool(live or self._waiting))):
                while self._waiting and len(live) < room:
                    request = self._waiting.popleft()
                    live.append(_Play(request, request.start()))
                    plays.append(live[-1])
                self._turn(live)
                live = [play for play in live if not play.episode.done]
        finally:
            self._watch.bar.close()
            for play in live:
                if not play.episode.done:
                    play.episode.close()
        self._watch.sum_up()
        return plays

    def _turn(self, live: Sequence[_Play]) -> None:
        replies: dict[_Play, Reply] = {}
        unanswered: list[tuple[_Play, Call]] = []
        for play in live:
            so_far = play.episode.transcript
            seed = derive_seed(self._run.seed, so_far.instance, so_far.rollout, len(so_far.turns))
            call = self._backend.call(play.episode.messages(), seed)
            too_long = call.prompt_ids is not None and self._backend.overflows(len(call.prompt_ids))
            if known := Reply(overflow=True) if too_long else self._cache.get(so_far, call):
                self._receive(play, call, known, replies)
            else:
                unanswered.append((play, call))
        with closing(self._backend.generate([call for _, call in unanswered])) as arriving:
            for index, reply in arriving:
                play, call = unanswered[index]
                self._cache.put(play.episode.transcript, call, reply)
                self._receive(play, call, reply, replies)

        answered = [play for play in live if play in replies]  # in an order that does not depend on the server
        self._run.task.step([play.episode for play in answered], [replies[play].text for play in answered])
        for play in answered:
            turn, reply = play.episode.transcript.turns[-1], replies[play]
            turn.prompt_tokens, turn.reply_tokens = reply.prompt_tokens, reply.reply_tokens
            turn.cut, turn.entropy = reply.cut, reply.entropy
            if play.episode.done:
                self._watch.ended(play.episode.transcript, play.calls)

    def _receive(self, play: _Play, call: Call, reply: Reply, replies: dict[_Play, Reply]) -> None:
        """Keep a reply for the step, or end its episode."""
        play.calls += 1
        self._watch.replied(reply)
        if reply.failure:
            play.episode.fail(reply.failure)
        elif reply.overflow or self._backend.overflows(reply.prompt_tokens):  # a chat API tells the length only now
            play.episode.stop(StopReason.CONTEXT_OVERFLOW)
        else:
            replies[play] = reply
            if self._run.spec.grad_norm:
                play.sampled.append((call.prompt_ids or [], reply.ids or []))
        if play.episode.done:
            self._watch.ended(play.episode.transcript, play.calls)


def _conclude(run: Run, backend: Backend, plays: Sequence[_Play]) -> None:
    """Work out what needs the model or all ranks, neither of which lm-eval gives a task when it asks for scores."""
    groups: dict[int, list[_Play]] = defaultdict(list)
    for play in plays:
        groups[play.request.doc_id].append(play)
    if any(turn.entropy is not None for play in plays for turn in play.episode.transcript.turns):
        run.record["token_entropy_method"] = backend.entropy_method
    if run.spec.grad_norm and run.spec.rollouts > 1:
        run.grad_norm = _grad_norm(run, backend, list(groups.values()))
    if backend.lm.world_size > 1:  # lm-eval crashes on a metric that one rank lacks altogether
        own = {name for group in groups.values() for name in run.scores([play.episode.transcript for play in group])}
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
