"""An update that is its own old policy, as the only one of a step is.

Its loss takes the detached log-probabilities for the old ones. The engine keeps them and the entropy, and gives them
back when verl asks for the old policy's pass, after the update. So verl's own code still makes its metrics of them.
"""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from verl.utils.tensordict_utils import get_non_tensor_data
from verl.workers.utils.padding import response_from_nested

#: Keys of a batch's `extra_info`: for such an update, and for the request that follows it.
ON_POLICY, RECALL = "verl_ext_on_policy", "verl_ext_recall"

Outputs = dict[str, torch.Tensor]  # nested, with one entry a token


class OnPolicyLoss:
    """Wraps verl's loss function for one update, and keeps that update's outputs."""

    def __init__(self, loss_function: Callable[..., Any]) -> None:
        self._loss_function = loss_function
        self._kept: dict[tuple[bytes, ...], Outputs] = {}

    def __call__(self, model_output: Outputs, data: TensorDict, **options: Any) -> Any:
        """The loss and metrics of a micro-batch."""
        data = data.clone(recurse=False)
        data["old_log_probs"] = response_from_nested(model_output["log_probs"].detach(), data["response_mask"])
        if not get_non_tensor_data(data, "calculate_entropy", False):
            model_output = {name: values for name, values in model_output.items() if name != "entropy"}
        return self._loss_function(model_output=model_output, data=data, **options)

    def keep(self, outputs: Outputs, data: TensorDict) -> None:
        """Take the outputs of the whole update."""
        columns = {name: outputs[name].cpu().unbind() for name in ("log_probs", "entropy")}
        for row, identity in enumerate(_identities(data)):
            self._kept[identity] = {name: column[row] for name, column in columns.items()}

    def recall(self, data: TensorDict) -> dict[str, Any]:
        """What a forward pass over the update's sequences would have given before it, in the order of `data`."""
        rows = [self._kept[identity] for identity in _identities(data)]
        outputs = {
            name: torch.nested.nested_tensor([row[name] for row in rows], layout=torch.jagged) for name in rows[0]
        }
        return {"model_output": outputs, "loss": [], "metrics": {}}


def _identities(data: TensorDict) -> list[tuple[bytes, ...]]:
    """What decides each sequence's outputs. verl may shuffle a mini-batch, and the store's keys do not come with it."""
    columns = (data[name].cpu().unbind() for name in ("input_ids", "depths", "loss_mask"))
    return [tuple(tensor.numpy().tobytes() for tensor in row) for row in zip(*columns, strict=True)]
