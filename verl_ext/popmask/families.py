"""What a model's config and class tell of how it can be trained on packed sequences."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from verl_ext.popmask import recurrent

#: What mixes tokens in a layer of each type.
_OPERATIONS = {
    "full_attention": ("attention",),
    "sliding_attention": ("attention",),
    "conv": ("convolution",),
    "linear_attention": ("convolution", "delta rule"),
}
#: Families that transformers keeps from SDPA only for their sinks.
_WITH_SINKS = frozenset({"gpt_oss"})


def unsupported_reason(config: Any) -> str | None:
    """Why the pop mask cannot make a packed sequence exact for a model."""
    text = config.get_text_config()
    follows_tree = text.model_type in recurrent.FAMILIES
    if getattr(text, "index_topk", None):
        return "an indexer chooses the keys of its attention"
    served = {kind for kind, operations in _OPERATIONS.items() if follows_tree or operations == ("attention",)}
    if others := set(_layer_types(text)) - served:
        return f"it has layers of type {', '.join(sorted(others))}"
    for kind, _ in _changing_ropes(text):
        return f"its {kind} RoPE depends on the length of the sequence"
    if getattr(text, "attn_logit_softcapping", None):
        return "it soft-caps its attention scores"
    # transformers states these only in private attributes. A model with code of its own is left to `guard`.
    if model_class := MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), None):
        if getattr(model_class, "_is_stateful", False) and not follows_tree:
            return "it has recurrent layers"
        if not model_class._supports_sdpa and text.model_type not in _WITH_SINKS:
            return "its attention has terms that scaled dot-product attention lacks"
        if not model_class._supports_attention_backend and not follows_tree:
            return "its attention cannot be replaced through transformers' AttentionInterface"
    return None


def operations(config: Any) -> Counter[str]:
    """How often a forward pass of a supported model mixes tokens in each way."""
    return Counter(name for kind in _layer_types(config.get_text_config()) for name in _OPERATIONS[kind])


def has_plain_attention(config: Any) -> bool:
    """Whether a model mixes tokens by softmax attention over its keys, and in no other way."""
    if unsupported_reason(config) or config.get_text_config().model_type in _WITH_SINKS:
        return False
    return set(operations(config)) == {"attention"}


def longest_exact_context(config: Any) -> int | None:
    """The length past which a model's RoPE changes with the input, if it does.

    Beyond it each token was sampled under frequencies of its own, so no one forward pass can match, even in replay.
    """
    return min((length for _, length in _changing_ropes(config.get_text_config())), default=None)


def stock_attention(config: Any) -> str | None:
    """The `attn_implementation` for replay. With None, transformers takes SDPA if the model allows it, else eager."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None  # SDPA drops the cap


def decoder_of(model: Any) -> Any:
    """The stack of text layers. `get_decoder` and `base_model` give Llama 4's with its head."""
    kind = type(model.config.get_text_config())
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and type(part.config) is kind][-1]


def ropes(config: Any) -> list[dict[str, Any]]:
    """A text config's RoPE parameters, and those of each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["full_attention"] * getattr(config, "num_hidden_layers", 0)


def _changing_ropes(config: Any) -> Iterator[tuple[str, int]]:
    for parameters in ropes(config):
        if parameters.get("rope_type") == "dynamic":
            yield "dynamic", config.max_position_embeddings
        elif parameters.get("rope_type") == "longrope":
            yield "longrope", parameters["original_max_position_embeddings"]
