"""The plugin for verl: with the CPU backend, the only code that imports it."""

import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from verl_ext.trainer.rollout.packed import packed_output

__all__ = ["packed_output"]

#: What the agent loop, the trainer and the engines are registered as; config/ext/base.yaml selects them by it.
NAME = "verl_ext"
ASYNC_NAME = "verl_ext_async"  # the trainer of `trainer.v1.trainer_mode=colocate_async`

#: The `actor_rollout_ref.rollout.name` of the CPU backend's server.
TRANSFORMERS_ROLLOUT = "transformers"

# verl warns of each engine that is not installed, and we use none of them.
warnings.filterwarnings("ignore", "(torchtitan|veomni|automodel|mindspeed|megatron) engine is not available")

# In a Ray worker `import verl` loads plugin.py, which imports the modules here. None may be half-imported by then.
import verl  # noqa: E402, F401


def __getattr__(name: str) -> Any:
    if name == "packed_output":  # on use, since plugin.py must register the platform before verl's agent loops load
        from verl_ext.trainer.rollout.packed import packed_output

        return packed_output
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
