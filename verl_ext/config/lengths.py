"""How long a packed row can get."""

from ragen_tasks.spec import TaskSpec

#: A generous allowance for the chat markers around one reply and its answer.
_MARKER_TOKENS = 64


def longest_response(spec: TaskSpec) -> int:
    """The most tokens that an episode adds to its first prompt in a packed row.

    No turn adds more than a whole context. If nothing leaves the context, an episode adds its last one, and each
    earlier reply as it was sampled. If turns leave only from the top, a turn adds its reply as sampled, that reply
    again where it survives, and an observation, counted at one token a character.
    """
    earlier_turns, edits = spec.max_turns - 1, spec.memory_class.edits
    is_one_action = not spec.tools and spec.format in (
        "tags",
        "agentic_rag_r1",
    )  # and so one observation of a known size
    bounds = [spec.max_tokens + earlier_turns * spec.max_context_tokens]
    if spec.agent:  # no two of its calls need share a token
        return spec.max_turns * spec.max_context_tokens
    if edits == "nowhere":
        bounds.append(spec.max_context_tokens + earlier_turns * (spec.max_tokens + _MARKER_TOKENS))
    if edits != "anywhere" and is_one_action and (observation := spec.longest_observation()):
        bounds.append(spec.max_tokens + earlier_turns * (2 * spec.max_tokens + observation + _MARKER_TOKENS))
    return min(bounds)
