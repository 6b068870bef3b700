"""How long a packed row can get."""

from ragen_tasks.envs.games.task import GameSpec
from ragen_tasks.envs.qa.task import RagSpec
from ragen_tasks.spec import TaskSpec

#: A generous allowance for the chat markers around one reply and its answer.
_MARKER_TOKENS = 64


def longest_response(spec: TaskSpec) -> int:
    """The most tokens that an episode adds to its first prompt in a packed row.

    No turn adds more than a whole context, which is what a history window comes to. A game without one adds its last
    context, and each earlier reply as it was sampled. A turn of the retrieval agent adds its reply as sampled, that
    reply again where it survives, and a result, counted at one token a character.
    """
    earlier_turns = spec.max_turns - 1
    bounds = [spec.max_tokens + earlier_turns * spec.max_context_tokens]
    if isinstance(spec, GameSpec) and spec.history is None:
        bounds.append(spec.max_context_tokens + earlier_turns * (spec.max_tokens + _MARKER_TOKENS))
    if isinstance(spec, RagSpec):
        turn = 2 * spec.max_tokens + spec.env.max_result_chars + _MARKER_TOKENS
        bounds.append(spec.max_tokens + earlier_turns * turn)
    return min(bounds)
