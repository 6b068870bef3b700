"""verl's FSDP engines for packed rows: actor, reference and critic."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from tensordict import TensorDict
from torch.utils.checkpoint import checkpoint
from transformers import PretrainedConfig
from verl.utils.device import get_device_id, get_device_name
from verl.utils.tensordict_utils import get_non_tensor_data, index_select_tensor_dict
from verl.utils.torch_functional import calculate_sum_pi_squared_from_logits, logprobs_from_logits
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine.utils import postprocess_batch_func

from verl_ext.popmask import guard
from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.families import longest_exact_context, stock_attention, unsupported_reason
from verl_ext.popmask.layouts import merged, picking, replayed
from verl_ext.trainer import NAME, compat
from verl_ext.trainer.engine.critics import load_value_model
from verl_ext.trainer.engine.passes import (
    MicroBatch,
    Pass,
    PassKind,
    micro_batches_of,
    pass_metrics,
    reach_of,
    schedule,
)
from verl_ext.trainer.engine.shortcuts import ON_POLICY, RECALL, OnPolicyLoss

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
            return f"verl's fused kernels ignore this model's {name}"
    return None


def needs_checkpointing(config: PretrainedConfig, tokens: int) -> bool:
    """Whether a pass over so many tokens would keep more than 1 GiB of activations in fp32, as a Llama's layers do."""
    text = config.get_text_config()
    intermediate = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    return 4 * tokens * text.num_hidden_layers * (10 * text.hidden_size + 4 * intermediate) > 2**30


@EngineRegistry.register(model_type="language_model", **_WHERE)
class PopMaskEngine(transformer_impl.FSDPEngineWithLMHead):
    """Runs a batch in bounded passes, under the pop mask or by replay. Outputs are 0 except before loss."""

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
        self._sizes: list[tuple[int, bool]] = []  # each pass's tokens, and whether it had a backward pass
        self._on_policy: OnPolicyLoss | None = None  # of the last update, until its outputs are recalled

    def _build_module(self) -> torch.nn.Module:
        config = self.model_config.hf_config
        if self.model_config.use_fused_kernels and (reason := unfusable_reason(config)):
            raise ValueError(f"{reason}. {_UNFUSE}")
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
        last, self._on_policy = self._on_policy, None
        if get_non_tensor_data(data, RECALL, False):
            if last is None:
                raise RuntimeError("The outputs of an on-policy update were asked for, but the last pass was not one.")
            return last.recall(data)
        on_policy = get_non_tensor_data(data, ON_POLICY, False)
        reach = None if forward_only else reach_of(loss_function, on_policy)
        if on_policy:
            loss_function = self._on_policy = OnPolicyLoss(loss_function)
        data = data.exclude("position_ids")  # depths take their place
        micro_batches: list[MicroBatch] = []
        self._sizes = []

        def own_split(data: TensorDict, dp_group: Any, **_: Any) -> tuple[list[Pass], None]:
            micro_batches.extend(micro_batches_of(data, self._pops))
            self._check_inputs(data, micro_batches)
            return schedule(micro_batches, data["max_token_len_per_gpu"], self._replays, reach, dp_group), None

        with ExitStack() as changes:
            changes.enter_context(compat.splitting_with(own_split))
            if get_device_name() == "cpu":
                from verl_ext.cpu.allocator import reusing_memory

                changes.enter_context(reusing_memory())
            super().forward_backward_batch(data, loss_function, forward_only)
        results = [self._result(micro_batch, loss_function) for micro_batch in micro_batches]
        output = postprocess_batch_func(results, [list(range(len(data)))], data)
        if self._on_policy:
            self._on_policy.keep(output["model_output"], data)
        if not forward_only and self.model_config.model_type == "language_model":
            separate = sum(micro_batch.separate_tokens() for micro_batch in micro_batches)
            output["metrics"].update(pass_metrics(self._sizes, separate, self.get_data_parallel_size()))
        return output

    def _check_inputs(self, data: TensorDict, micro_batches: list[MicroBatch]) -> None:
        if any("pixel_values" in key for own in data.get("multi_modal_inputs", ()) for key in own.data or ()):
            raise ValueError("An episode holds an image, and the pop mask is for text. Train on it without +ext=.")
        limit = longest_exact_context(self.model_config.hf_config)
        longest = 1 + max(micro_batch.depths.max() for micro_batch in micro_batches)
        if self._pops and limit and longest > limit:
            raise ValueError(
                f"A context has {longest} tokens, but past {limit} this model's RoPE changes with the length, so no "
                f"forward pass equals what was sampled. Set ext.max_context_tokens={limit}."
            )

    @torch.no_grad()
    def _result(self, micro_batch: MicroBatch, loss_function: Callable[..., Any] | None) -> dict[str, Any]:
        """What verl's own step gives for a micro-batch. No single pass may have seen all of its outputs."""
        outputs = micro_batch.outputs()
        if loss_function is None:
            return {"model_output": outputs, "loss": 1.0}
        data = micro_batch.data.to(get_device_id())
        loss, metrics = loss_function(model_output=outputs, data=data, dp_group=self.get_data_parallel_group())
        return {"model_output": outputs, "loss": loss.item(), "metrics": metrics}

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

    def forward_step(self, micro_batch: Pass, loss_function: Any, forward_only: bool) -> Any:
        """One pass. verl's loop takes it for a micro-batch, and calls `backward` on the loss."""
        self._pass = work = micro_batch

        def share_of_loss(model_output: dict[str, torch.Tensor], **options: Any) -> Any:
            if work.kind is not PassKind.LOSS:
                return 0 * next(iter(model_output.values())).values().sum(), {}
            with torch.random.fork_rng(devices=[]):  # a loss that draws tokens must draw the same in every pass
                return loss_function(model_output=model_output, **options)

        rows = index_select_tensor_dict(work.micro_batch.data, work.rows.tolist())
        with self._this_pass, nullcontext() if work.has_backward else torch.no_grad():
            loss, _ = super().forward_step(rows, share_of_loss, forward_only)
        return (loss if work.has_backward else loss.requires_grad_()), {}  # `backward` then ends at this leaf

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict[str, Any], dict[str, Any]]:
        whole, wanted, device = self._pass.micro_batch, self._pass.wanted, micro_batch["input_ids"].device
        inputs, picks = layout = (replayed if self._replays else merged)(whole.ids, whole.depths, wanted).to(device)
        self._sizes.append((layout.tokens, self._pass.has_backward))
        self._this_pass.enter_context(picking(self._model, picks))
        labels = torch.from_numpy(whole.ids[wanted + 1]).to(device)
        fused: dict[str, Any] = {}
        if self.model_config.use_fused_kernels:
            fused = {"shift_labels": labels[None], "temperature": micro_batch["temperature"], "return_dict": True}
        return {**inputs, **fused}, {"labels": labels}

    def prepare_model_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: TensorDict, logits_processor_func: Any
    ) -> dict[str, torch.Tensor]:
        self._this_pass.close()
        return self._pass.micro_batch.record(self._pass, self._picked_outputs(output, micro_batch, **output_args))

    def _picked_outputs(self, output: Any, micro_batch: TensorDict, labels: torch.Tensor) -> dict[str, torch.Tensor]:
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
            rows = self._pass.rows.searchsorted(self._pass.micro_batch.rows_of(self._pass.wanted))
            logits = logits / temperature[rows, None].clamp(min=1e-8).to(logits.dtype)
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
        with compat.loading_critics_with(load_value_model):
            return super()._build_module()

    def _picked_outputs(self, output: Any, micro_batch: TensorDict, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"values": output.logits.flatten()}


def check_engines(strategy: str) -> None:
    """Raise unless verl would take our engines. Without their vendor it silently takes its own, which has no mask."""
    for model_type in ("language_model", "value_model"):
        if not issubclass(EngineRegistry.get_engine_cls(model_type, strategy), PopMaskEngine):
            raise RuntimeError(
                f"verl chose an engine without the pop mask. Ray's workers need VERL_ENGINE_VENDOR={NAME}."
            )
