"""verl's FSDP engines for packed rows: actor, reference and critic."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForTokenClassification, PretrainedConfig
from verl.utils.device import get_device_name
from verl.utils.tensordict_utils import get_non_tensor_data
from verl.utils.torch_functional import calculate_sum_pi_squared_from_logits, logprobs_from_logits
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl

from verl_ext.popmask import guard
from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.guards import longest_exact_context, stock_attention, unsupported_reason
from verl_ext.popmask.layouts import merged, picking, replayed
from verl_ext.trainer import NAME, compat
from verl_ext.trainer.micro_batches import NO_BACKWARD, Rows, split
from verl_ext.trainer.monitoring.work import pass_metrics
from verl_ext.trainer.on_policy import ON_POLICY, RECALL, OnPolicyLoss

#: Holds `ext.pop_mask` in Ray's workers, since verl gives an engine only its own parts of the config.
MODE_VARIABLE = "VERL_EXT_POP_MASK"

_WHERE = {"backend": ["fsdp", "fsdp2"], "device": ["cuda", "cpu"], "vendor": NAME}
_UNFUSE = "Set actor_rollout_ref.model.use_fused_kernels=false."

#: Log-probabilities are taken for this many tokens at a time. Without flash-attn, verl would take them one by one.
_TOKENS_AT_ONCE = 1024


def unfusable_reason(config: PretrainedConfig) -> str | None:
    """Why verl's fused kernels, which take logits for a plain product with the head, would be wrong for a model."""
    for name in ("final_logit_softcapping", "logits_soft_cap", "logit_scale", "logits_scaling", "lm_head_multiplier"):
        if getattr(config.get_text_config(), name, None) not in (None, 1):
            return f"verl's fused kernels ignore this model's {name}."
    return None


def needs_checkpointing(config: PretrainedConfig, tokens: int) -> bool:
    """Whether a pass over so many tokens would keep more than 1 GiB of activations in fp32, as a Llama's layers do."""
    text = config.get_text_config()
    intermediate = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    return 4 * tokens * text.num_hidden_layers * (10 * text.hidden_size + 4 * intermediate) > 2**30


@EngineRegistry.register(model_type="language_model", **_WHERE)
class PopMaskEngine(transformer_impl.FSDPEngineWithLMHead):
    """Lays a micro-batch out for the pop mask or for replay. Outputs are 0 except before a token that has loss."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        mode = os.environ.get(MODE_VARIABLE, "tree")
        if mode not in ("tree", "replay", "off"):
            raise ValueError(f"{MODE_VARIABLE} is {mode!r}. Use tree, replay or off.")
        if self.use_ulysses_sp:
            raise ValueError("Packed rows cannot be split across ranks. Set ulysses_sequence_parallel_size=1.")
        self._pops = mode != "off"
        self._replays = mode == "replay" or (mode == "off" and bool(unsupported_reason(self.model_config.hf_config)))
        self._this_pass = ExitStack()
        self._tokens = (0, 0)  # of this pass, and of separate sequences in its place
        self._on_policy: OnPolicyLoss | None = None  # of the last update, until its outputs are recalled

    def _build_module(self) -> torch.nn.Module:
        config = self.model_config.hf_config
        if self.model_config.use_fused_kernels and (reason := unfusable_reason(config)):
            raise ValueError(f"{reason} {_UNFUSE}")
        config._attn_implementation = stock_attention(config) if self._replays else ATTENTION
        self._model = super()._build_module()  # without the wrappers of LoRA and FSDP
        if self.model_config.use_fused_kernels and self._model.get_output_embeddings().bias is not None:
            raise ValueError(f"verl's fused kernels ignore the bias of this model's head. {_UNFUSE}")
        tokens = self.engine_config.max_token_len_per_gpu or 0
        if self.model_config.enable_gradient_checkpointing is None and needs_checkpointing(config, tokens):
            self._model.gradient_checkpointing_enable({"use_reentrant": False})
        if not self._replays:
            guard(self._model)
        return self._model

    def _build_fsdp_module(self, module: torch.nn.Module) -> torch.nn.Module:
        with ExitStack() as changes:
            if get_device_name() == "cpu":
                changes.enter_context(compat.without_offloading(self.engine_config))
            if self.model_config.use_fused_kernels:
                # They read the head's weight without calling the head, so FSDP2 would never gather it as its own unit.
                changes.enter_context(compat.not_wrapping(self._model.get_output_embeddings()))
            return super()._build_fsdp_module(module)

    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        def own_split(data: TensorDict, dp_group: Any, **_: Any) -> Any:
            return split(data, self._pops, self._replays, dp_group)

        last, self._on_policy = self._on_policy, None
        if get_non_tensor_data(data, RECALL, False):
            if last is None:
                raise RuntimeError("The outputs of an on-policy update were asked for, but the last pass was not one.")
            return last.recall(data)
        if get_non_tensor_data(data, ON_POLICY, False):
            loss_function = self._on_policy = OnPolicyLoss(loss_function)
        with ExitStack() as changes:
            if get_non_tensor_data(data, "use_dynamic_bsz", True):
                changes.enter_context(compat.splitting_with(own_split))
            if get_device_name() == "cpu":
                from verl_ext.cpu.allocator import reusing_memory

                changes.enter_context(reusing_memory())
            return super().forward_backward_batch(data, loss_function, forward_only)

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """For the reference's pass, which may be the first of all.

        PEFT also freezes the adapter, and FSDP2 settles the gradients' dtype by what is trainable at its first pass.
        """
        trained = [weight for weight in self.module.parameters() if weight.requires_grad]
        with super().disable_adapter():
            for weight in trained:
                weight.requires_grad_()
            yield

    def optimizer_zero_grad(self) -> None:
        """On the CPU, the gradients' memory also goes back to the system, before the rollout server needs it."""
        super().optimizer_zero_grad()
        if get_device_name() == "cpu":
            from verl_ext.cpu.allocator import release_memory

            release_memory()

    def forward_step(self, micro_batch: TensorDict, loss_function: Any, forward_only: bool) -> Any:
        no_backward = get_non_tensor_data(micro_batch, NO_BACKWARD, False)
        with self._this_pass, torch.no_grad() if no_backward else nullcontext():
            loss, output = super().forward_step(micro_batch, loss_function, forward_only)
        if not forward_only and self.model_config.model_type == "language_model":
            output["metrics"].update(pass_metrics(*self._tokens, not no_backward, self.get_data_parallel_size()))
        return (loss.requires_grad_() if no_backward else loss), output  # verl's `backward` then ends at this leaf

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict[str, Any], dict[str, Any]]:
        rows, device = Rows.of(micro_batch, self._pops), micro_batch["input_ids"].device
        limit = longest_exact_context(self.model_config.hf_config)
        if self._pops and limit and rows.depths.max() >= limit:
            raise ValueError(
                f"A context has {rows.depths.max() + 1} tokens, but past {limit} this model's RoPE changes with the "
                f"length, so no forward pass equals what was sampled. Set ext.max_context_tokens={limit}."
            )
        # A micro-batch of padding has no loss, but its rank must still make the pass.
        wanted = rows.wanted if len(rows.wanted) else np.array([0])
        inputs, picks = (replayed if self._replays else merged)(rows.ids, rows.depths, wanted).to(device)
        self._tokens = inputs["input_ids"].numel(), rows.separate_tokens()
        self._this_pass.enter_context(picking(self._model, picks))
        labels = torch.from_numpy(rows.ids[wanted + 1]).to(device)
        fused: dict[str, Any] = {}
        if self.model_config.use_fused_kernels:
            fused = {"shift_labels": labels[None], "temperature": micro_batch["temperature"], "return_dict": True}
        return {**inputs, **fused}, {"wanted": torch.from_numpy(wanted).to(device), "labels": labels}

    def prepare_model_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: TensorDict, logits_processor_func: Any
    ) -> dict[str, torch.Tensor]:
        self._this_pass.close()
        ids, wanted = micro_batch["input_ids"], output_args["wanted"]
        return {
            name: torch.nested.nested_tensor_from_jagged(
                values.new_zeros(len(ids.values())).index_put((wanted,), values), ids.offsets()
            )
            for name, values in self._picked_outputs(output, micro_batch, **output_args).items()
        }

    def _picked_outputs(
        self, output: Any, micro_batch: TensorDict, wanted: torch.Tensor, labels: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        with_entropy = get_non_tensor_data(micro_batch, "calculate_entropy", False)
        reports_entropy = with_entropy or self._on_policy is not None
        with_squares = get_non_tensor_data(micro_batch, "calculate_sum_pi_squared", False)
        if getattr(output, "log_probs", None) is not None:
            if with_squares:
                raise ValueError("calculate_sum_pi_squared needs logits. Set use_fused_kernels=false.")
            fused = {"log_probs": output.log_probs.flatten()}
            return {**fused, "entropy": output.entropy.flatten()} if reports_entropy else fused

        logits, temperature = output.logits.squeeze(0), micro_batch["temperature"]
        if isinstance(temperature, torch.Tensor):  # one for each row
            row = torch.searchsorted(micro_batch["input_ids"].offsets(), wanted, right=True) - 1
            logits = logits / temperature[row, None].clamp(min=1e-8).to(logits.dtype)
        elif temperature != 1:
            logits = logits / max(temperature, 1e-8)
        parts = zip(logits.split(_TOKENS_AT_ONCE), labels.split(_TOKENS_AT_ONCE), strict=True)
        log_probs = [logprobs_from_logits(part[None], ids[None], inplace_backward=False) for part, ids in parts]
        outputs = {"log_probs": torch.cat(log_probs, dim=1).squeeze(0).float()}  # verl's store takes one dtype a field
        if reports_entropy:
            outputs["entropy"] = self._entropy(logits if with_entropy else logits.detach())
        if with_squares:
            outputs["sum_pi_squared"] = calculate_sum_pi_squared_from_logits(logits)
        return outputs

    def _entropy(self, logits: torch.Tensor) -> torch.Tensor:
        config = self.engine_config
        chunks = (config.entropy_from_logits_chunk_size,) if config.entropy_from_logits_with_chunking else ()
        if config.entropy_checkpointing:
            return checkpoint(self.compute_entropy_from_logits, logits, *chunks, use_reentrant=False)
        return self.compute_entropy_from_logits(logits, *chunks)


@EngineRegistry.register(model_type="value_model", **_WHERE)
class PopMaskValueEngine(PopMaskEngine):
    """The critic: a value for each token whose next one has loss."""

    def _build_module(self) -> torch.nn.Module:
        if self.model_config.use_fused_kernels:
            raise ValueError("Fused kernels need a language-model head. Set critic.model.use_fused_kernels=false.")
        with compat.loading_critics_with(_load_value_model):
            return super()._build_module()

    def _picked_outputs(
        self, output: Any, micro_batch: TensorDict, wanted: torch.Tensor, labels: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        return {"values": output.logits.flatten()}


def check_engines(strategy: str) -> None:
    """Raise unless verl would take our engines. Without their vendor it silently takes its own, which has no mask."""
    for model_type in ("language_model", "value_model"):
        if not issubclass(EngineRegistry.get_engine_cls(model_type, strategy), PopMaskEngine):
            raise RuntimeError(
                f"verl chose an engine without the pop mask. Ray's workers need VERL_ENGINE_VENDOR={NAME}."
            )


def _load_value_model(
    local_path: str, torch_dtype: torch.dtype, model_config: PretrainedConfig, trust_remote_code: bool
) -> torch.nn.Module:
    return AutoModelForTokenClassification.from_pretrained(
        local_path, dtype=torch_dtype, config=model_config, trust_remote_code=trust_remote_code
    )
