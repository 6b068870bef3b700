"""Fitting a backend to a task before the first call, and saying what the run will take."""

from collections.abc import Mapping

from lm_eval.api.model import LM

from ragen_tasks.episode.parts import format_class
from ragen_tasks.errors import InputError
from ragen_tasks.harness.arguments import call_seed, output_fault
from ragen_tasks.harness.backends import Backend, open_backend
from ragen_tasks.harness.backends.base import from_all_ranks
from ragen_tasks.harness.run import Run
from ragen_tasks.harness.watch import logger

MANY_CALLS = 1000


def prepare(lm: LM, run: Run, episodes: int) -> Backend:
    """The backend for a run, of whose episodes this rank plays so many."""
    spec = run.spec
    if fault := from_all_ranks(lm, output_fault() if lm.rank == 0 else None)[0]:
        raise InputError(fault)
    run.seed = call_seed(run.seed)
    backend = open_backend(lm, run.gen_kwargs, spec.max_context_tokens)
    if format_class(spec).is_running_text:
        backend.continue_text(spec.format)
    if spec.prefill:
        backend.check_prefill()
    examples = run.record["example_tokens"] = backend.example_tokens = backend.count_examples(run.task.examples)
    if backend.overflows(prompt_tokens=examples + 1):
        raise InputError(
            f"{spec.task} gives a reply {spec.max_tokens} tokens, but the backend holds {backend.context_limit}. "
            f"Set max_length={spec.max_context_tokens + examples} in --model_args, or lower max_tokens."
        )
    for key in ("grad_norm", "collapse"):
        if getattr(spec, key) and not backend.differentiable:
            raise InputError(f"{spec.task}: {key} needs the model's weights. Use --model hf, or leave {key} out.")
    run.record["prompt_format"] = backend.prompt_format
    run.depart("temperature", spec.temperature, backend.temperature())
    run.depart("max_context_tokens", spec.max_context_tokens, backend.context_limit)

    run.task.prepare(lm.cache_hook.dbdict)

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


def advise_on_length(lm: LM, episodes: Mapping[Run, int]) -> None:
    """Tell how to shorten and resume a long evaluation, given how many episodes of each run this rank plays."""
    calls = sum(from_all_ranks(lm, sum(count * run.spec.max_turns for run, count in episodes.items())))
    if calls < MANY_CALLS or lm.rank != 0:
        return
    ways = ["--limit 32 plays 32 instances"]
    if any(run.spec.rollouts > 1 for run in episodes):
        ways.append("""--metadata '{"ragen": {"rollouts": 1}}' plays each once""")
    resume = " With --use_cache cache/NAME, an interrupted run resumes." if lm.cache_hook.dbdict is None else ""
    logger.info("This may take up to %s calls. For a shorter run, %s.%s", f"{calls:,}", ", and ".join(ways), resume)


def _in_words(setting: str, protocol: object, used: object) -> str:
    return f"{setting} {used!r}" if protocol is None else f"{setting} {used!r}, not {protocol!r}"
