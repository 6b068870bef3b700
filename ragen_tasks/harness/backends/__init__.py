"""One way to prompt and sample, over the differences between lm-eval's backends.

`generate_until` returns bare text. It hides how long a reply was and whether it was cut, shares one seed among all
requests, and turns some server faults into empty replies. So for the common backends we call the layer beneath it.
"""

from collections.abc import Mapping
from typing import Any

from lm_eval.api.model import LM

from ragen_tasks.errors import InputError
from ragen_tasks.harness.backends.api import ApiBackend
from ragen_tasks.harness.backends.base import Backend, Call, Reply, author, families

__all__ = ["Backend", "Call", "Reply", "open_backend"]


def open_backend(lm: LM, gen_kwargs: Mapping[str, Any], max_context_tokens: int) -> Backend:
    """A subclass that generates in its own way is left to it. The imports wait, since they bring torch or vLLM."""
    backend: type[Backend] = Backend
    generates = author(lm, "generate_until")
    if generates == "GGUFLM":
        raise InputError(
            "lm-eval's gguf backend sends no token limit and always decodes greedily. For the same server, use "
            "--model local-chat-completions --model_args base_url=http://HOST:PORT/v1/chat/completions."
        )
    if generates == "TemplateAPI" and "LocalCompletionsAPI" in families(lm) and "SGLANGGENERATEAPI" not in families(lm):
        backend = ApiBackend
    elif (
        generates == author(lm, "_model_generate") == "HFLM" and lm.backend == "causal" and hasattr(lm.model, "buffers")
    ):
        from ragen_tasks.harness.backends.hf import HfBackend

        backend = HfBackend
    elif generates == "VLLM":
        from ragen_tasks.harness.backends.vllm import VllmBackend

        backend = VllmBackend
    return backend(lm, gen_kwargs, max_context_tokens)
