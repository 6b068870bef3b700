"""How far the gradient of one token's output reaches under each of verl's losses."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from verl.workers.utils.losses import ppo_loss, value_loss

_TOKENWISE = {"vanilla", "gpg", "cispo", "sapo", "dppo_tv", "dppo_kl", "dro"}
#: These read a sequence's importance ratio, which in an on-policy update is 1 whatever the outputs.
_BY_SEQUENCE_RATIO = {"gspo", "geo_mean"}
_SUMS_ROWS = _TOKENWISE | {"gspo"}


class Reach(NamedTuple):
    """What is known of a loss. Of one that is not verl's own, nothing is."""

    is_tokenwise: bool = False  # an output's gradient depends on no other output
    sums_rows: bool = False  # the loss of a micro-batch is the sum of those of its sequences


def reach_of(loss_function: Callable[..., Any], on_policy: bool) -> Reach:
    """verl's workers bind their config to one of its two loss functions."""
    if not isinstance(loss_function, partial) or loss_function.func not in (ppo_loss, value_loss):
        return Reach()
    config = loss_function.keywords["config"]
    mode = config.policy_loss.loss_mode if loss_function.func is ppo_loss else "vanilla"
    is_tokenwise = mode in _TOKENWISE or (on_policy and mode in _BY_SEQUENCE_RATIO)
    # Without a factor, this aggregation divides by the longest response of the micro-batch.
    divides_by_longest = config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None
    return Reach(is_tokenwise, mode in _SUMS_ROWS and not divides_by_longest)
