"""Playing episodes on an lm-eval model, all live ones in one batch a turn."""

import json
import logging
from dataclasses import dataclass
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from ragen_tasks.episode import Episode, StopReason, Task
from ragen_tasks.harness.backend import Backend
from ragen_tasks.seeds import derive_seed
from ragen_tasks.spec import TaskSpec

logger = logging.getLogger("lm_eval.ragen")  # under lm-eval's handler and --verbosity

REQUEST_TYPE = "play_episodes"


@dataclass(eq=False)
class Run:
    """What the episodes of one task share in one evaluation."""

    spec: TaskSpec
    task: Task
    gen_kwargs: dict[str, Any]
    system: str | None
    seed: int | None
    record: dict[str, Any]  # goes into the results file


class EpisodeRequest(Instance):
    """Asks for one rollout. The response is its transcript, as JSON."""

    def __init__(self, run: Run, doc: dict[str, Any], prompt: str, rollout: int, metadata: tuple[Any, ...]) -> None:
        super().__init__(REQUEST_TYPE, doc, (prompt, run.gen_kwargs), rollout, metadata)
        self.run = run

    def start(self) -> Episode:
        episode: Episode = self.run.task.start(json.loads(self.doc["instance"]), self.idx)
        episode.transcript.system = self.run.system
        return episode


def play_episodes(lm: LM, requests: list[EpisodeRequest]) -> list[str]:
    """Answer each request with its transcript. A request that repeats, as padding between ranks, is played once."""
    episodes: dict[int, Episode] = {}
    for run in dict.fromkeys(request.run for request in requests):
        unique = {id(request): request for request in requests if request.run is run}
        started = {key: request.start() for key, request in unique.items()}
        _play(run, Backend(lm, run.gen_kwargs), list(started.values()))
        episodes |= started
    return [episodes[id(request)].transcript.model_dump_json() for request in requests]


# The evaluator calls the model's method that is named by a request's type, and has no other seam for many turns.
setattr(LM, REQUEST_TYPE, play_episodes)


def _play(run: Run, backend: Backend, episodes: list[Episode]) -> None:
    spec = run.spec
    context_limit = min(spec.max_context_tokens, backend.max_length or spec.max_context_tokens)
    if advice := backend.speed_advice():
        logger.warning("%s may take %d calls. %s", spec.task, len(episodes) * spec.max_turns, " ".join(advice))
    for turn in range(spec.max_turns):
        live, prompts = [], []
        for episode in (episode for episode in episodes if not episode.done):
            prompt = backend.render(episode.messages())
            if backend.overflows(prompt, context_limit - spec.max_tokens):
                episode.stop(StopReason.CONTEXT_OVERFLOW)
            else:
                live.append(episode)
                prompts.append(prompt)
        if not live:
            break
        logger.info("%s: turn %d of %d, %d episodes", spec.task, turn + 1, spec.max_turns, len(live))
        seeds = [derive_seed(run.seed, e.transcript.instance, e.transcript.rollout, turn) for e in live]
        run.task.step(live, backend.generate(prompts, seeds))

    run.record["prompt_format"] = backend.prompt_format
    if overflows := sum(episode.transcript.stop_reason is StopReason.CONTEXT_OVERFLOW for episode in episodes):
        setting = "max_context_tokens" if context_limit == spec.max_context_tokens else "max_length in --model_args"
        logger.warning(
            "%s: %d of %d episodes outgrew the context of %d tokens and count as failures. To allow more, raise %s.",
            *(spec.task, overflows, len(episodes), context_limit, setting),
        )
