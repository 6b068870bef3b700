"""Between a task's sampling settings and lm-eval's generation arguments."""

from collections.abc import Mapping
from typing import Any

from ragen_tasks.errors import InputError
from ragen_tasks.spec import TaskSpec

#: lm-eval's other names for `max_gen_toks`.
LENGTH_ALIASES = ("max_new_tokens", "max_tokens", "max_completion_tokens")


def generation_kwargs(spec: TaskSpec) -> dict[str, Any]:
    """A task's sampling settings under lm-eval's names.

    There are no stop strings. lm-eval strips them, so a reply that was cut off would look like one that closed its
    tag, and a tag inside reasoning would end the reply.
    """
    return {
        "temperature": spec.temperature,
        "do_sample": spec.temperature > 0,
        "max_gen_toks": spec.max_tokens,
        "until": [],
    }


def sampling_overrides(gen_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The task settings that --gen_kwargs changes."""
    if gen_kwargs.get("until") or gen_kwargs.get("stop"):
        raise InputError("--gen_kwargs: multi-turn tasks cut replies themselves. Leave out `until` and `stop`.")
    if "seed" in gen_kwargs:
        raise InputError("--gen_kwargs: one `seed` would make all rollouts alike. Use --seed.")
    if gen_kwargs.get("n", 1) != 1 or gen_kwargs.get("num_return_sequences", 1) != 1:
        raise InputError(
            """--gen_kwargs: a call gives one reply. For more, use --metadata '{"ragen": {"rollouts": N}}'."""
        )
    overrides = {}
    if lengths := [gen_kwargs[key] for key in ("max_gen_toks", *LENGTH_ALIASES) if key in gen_kwargs]:
        overrides["max_tokens"] = lengths[0]
    if "temperature" in gen_kwargs:
        overrides["temperature"] = gen_kwargs["temperature"]
    if not gen_kwargs.get("do_sample", True):
        overrides["temperature"] = 0.0
    return overrides
