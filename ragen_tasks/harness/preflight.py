"""Fitting a backend to a task before the first call, and saying what the run will take."""

from lm_eval.api.model import LM

from ragen_tasks.errors import InputError
from ragen_tasks.harness.backends import Backend, open_backend
from ragen_tasks.harness.ranks import from_all_ranks
from ragen_tasks.harness.run import Run
from ragen_tasks.harness.watch import logger


def prepare(lm: LM, run: Run, episodes: int) -> Backend:
    """The backend for a run, of whose episodes this rank plays so many."""
    spec = run.spec
    backend = open_backend(lm, run.gen_kwargs, spec.max_context_tokens)
    if backend.overflows(prompt_tokens=1):
        raise InputError(
            f"{spec.task} gives a reply {spec.max_tokens} tokens, but the backend holds {backend.context_limit}. "
            f"Set max_length={spec.max_context_tokens} in --model_args, or lower max_tokens."
        )
    if spec.grad_norm and not backend.differentiable:
        raise InputError(f"{spec.task}: grad_norm needs the model's weights. Use --model hf, or leave grad_norm out.")
    run.record["prompt_format"] = backend.prompt_format
    run.depart("temperature", spec.temperature, backend.temperature())
    run.depart("max_context_tokens", spec.max_context_tokens, backend.context_limit)

    episodes = sum(from_all_ranks(lm, episodes))
    if lm.rank == 0:
        logger.info("%s: %d episodes, in at most %d calls.", spec.task, episodes, episodes * spec.max_turns)
        if changes := "; ".join(_in_words(key, **change) for key, change in run.record["departures"].items()):
            logger.warning("%s departs from its protocol, as the results will record: %s.", spec.task, changes)
        if spec.grad_norm and spec.rollouts == 1:
            logger.warning("%s: grad_norm is left out, since one rollout has no advantage over others.", spec.task)
        for advice in backend.advice():
            logger.warning("%s: %s", spec.task, advice)
    return backend


def _in_words(setting: str, protocol: object, used: object) -> str:
    return f"{setting} {used!r}" if protocol is None else f"{setting} {used!r}, not {protocol!r}"
