"""RAGEN-2's collapse metric in training. The actor scores each prompt's continuations as one packed sequence."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from verl.utils.tensordict_utils import get_tensordict

from ragen_tasks.collapse import STD_EPSILON, Floats, Ids, PlayedTurn, collapse_metrics
from verl_ext.config.view import RunConfig
from verl_ext.popmask import Row, pack
from verl_ext.trainer.rollout.records import EpisodeRecord
from verl_ext.trainer.rollout.store import read_fields

_DECAY = 0.9  # of the running standard deviation

#: verl's `compute_log_prob`: for a batch, `log_probs` of the token after each one.
Actor = Callable[[TensorDict], TensorDict]


class CollapseMeter:
    """Applies `ext.collapse`."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config

    def measure(
        self,
        step: int,
        records: Mapping[str, EpisodeRecord],
        tokenizer: Any,
        actor: Actor,
        running_std: dict[str, float],
    ) -> dict[str, float]:
        """The metrics of a step's episodes, at the first step and at every `freq`-th. It updates `running_std`."""
        freq = self._config.ext.collapse.freq
        if not (freq and (step == 1 or step % freq == 0)):
            return {}
        groups = defaultdict(list)
        for key, tensors in read_fields("train", list(records), ["input_ids", "depths", "loss_mask"]).items():
            groups[records[key].group].append(played_turns(records[key], tensors))
        score = partial(self.cross_log_probs, actor)
        metrics = collapse_metrics(
            list(groups.values()), tokenizer, score, self._config.ext.collapse.samples, seed=step
        )
        metrics |= running_zscores(metrics, running_std)
        return {f"ext/{name}": value for name, value in metrics.items()}

    def cross_log_probs(self, actor: Actor, prompts: Sequence[Ids], continuations: Sequence[Ids]) -> Floats:
        """The log-probability of each continuation (rows) after each prompt (columns)."""
        # Without the mask, branches would meet.
        parts = [continuations] if self._config.ext.pop_mask != "off" else [[ids] for ids in continuations]
        rows = [pack((prompt, ids) for ids in part) for prompt in prompts for part in parts]
        padding = [pack([(prompts[0][:1], continuations[0][:1])])] * (-len(rows) % self._config.ranks)
        outputs = actor(self._batch(rows + padding))["log_probs"].unbind()
        by_token = torch.cat([own[:-1][row.loss_mask[1:]] for row, own in zip(rows, outputs, strict=False)])
        starts = np.cumsum([0, *map(len, continuations[:-1])])
        return np.add.reduceat(by_token.double().numpy().reshape(len(prompts), -1), starts, axis=1).T

    def _batch(self, rows: Sequence[Row]) -> TensorDict:
        columns = {
            "input_ids": [row.input_ids for row in rows],
            "depths": [row.position_ids for row in rows],
            "loss_mask": [row.loss_mask[1:].long() for row in rows],  # verl's covers a sequence's end
        }
        nested = {name: torch.nested.as_nested_tensor(own, layout=torch.jagged) for name, own in columns.items()}
        return get_tensordict(nested, {"temperature": self._config.rollout.temperature, "compute_loss": False})


def played_turns(record: EpisodeRecord, tensors: Mapping[str, torch.Tensor]) -> list[PlayedTurn]:
    """Each call's prompt, which is the path to its first sampled token in the packed sequence, and its reply."""
    ids, depths = tensors["input_ids"].numpy(), tensors["depths"].numpy()
    first_prompt = len(ids) - len(tensors["loss_mask"])
    turns = []
    for turn, start in zip(record.transcript.turns, record.reply_starts, strict=True):
        before = depths[: first_prompt + start + 1]
        lowest_after = np.minimum.accumulate(before[:0:-1])[::-1]
        turns.append(PlayedTurn(ids[: len(lowest_after)][before[:-1] < lowest_after].tolist(), turn.reply))
    return turns


def running_zscores(metrics: Mapping[str, float], running_std: dict[str, float]) -> dict[str, float]:
    """Each `mi` over a running mean of its `marginal_std`, which starts at the first value and is updated in place."""
    zscores = {}
    for name in [name for name in metrics if "marginal_std" in name]:
        running_std[name] = _DECAY * running_std.get(name, metrics[name]) + (1 - _DECAY) * metrics[name]
        mi = metrics[name.replace("marginal_std", "mi")]
        zscores[name.replace("marginal_std", "zscore_ema")] = mi / (running_std[name] + STD_EPSILON)
    return zscores
