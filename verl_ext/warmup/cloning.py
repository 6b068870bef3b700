"""Fine-tuning a model on episodes, one packed row each."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    get_cosine_schedule_with_warmup,
)

from ragen_tasks.episode import Transcript, Turn
from ragen_tasks.episode.chat.call_syntax import CALL
from ragen_tasks.episode.chat.reasoning import END_THINK, THINK, prefilled
from ragen_tasks.episode.chat.template import template_of
from ragen_tasks.episode.encoding import encode_prompt, with_prefill
from ragen_tasks.episode.examples import example_tokens
from ragen_tasks.errors import InputError
from ragen_tasks.spec import TaskSpec
from verl_ext.popmask import Row, guard, pack_forest
from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.exactness import Probe
from verl_ext.popmask.families import decoder_of, stock_attention
from verl_ext.popmask.layouts import cut, merged, picked_logits, replayed

PASS_TOKENS = 4096
LARGEST_GAP = 12


def load(path: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """A model in fp32 and in the class that verl trains, under the pop mask if that is exact, and its tokenizer."""
    trust = {"trust_remote_code": trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(path, **trust)
        has_vision = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto_class = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
        probe = Probe(config, partial(auto_class.from_config, **trust))
        replays = probe.untried or probe.fault(replays=False)
        if replays and (fault := probe.fault(replays=True)):
            raise InputError(f"--model {path} cannot be trained exactly: {fault}. Choose another model.")
        attention = stock_attention(config) if replays else ATTENTION
        model = auto_class.from_pretrained(path, dtype=torch.float32, attn_implementation=attention, **trust)
        return model, AutoTokenizer.from_pretrained(path, **trust)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"--model {path} did not load: {error}") from None


def to_row(transcript: Transcript, spec: TaskSpec, tokenizer: Any) -> tuple[Row, bool]:
    """The turns that are within the task's token limits, as the trainer would pack them; and whether all are.

    A malformed reply is only context.
    """
    calls, turns = [], {number: turn for number, turn in enumerate(transcript.turns) if turn.well_formed}
    encode = partial(encode_prompt, tokenizer=tokenizer, template_kwargs={})
    allowed = spec.max_context_tokens + example_tokens(transcript.examples, encode)
    for number, turn in turns.items():
        prefill = None if number and transcript.turns[number - 1].asks else spec.prefill
        context = with_prefill(transcript.context(number), prefill)
        prompt = encode(context, tools=transcript.schemas(number))
        assert prompt.text is not None and prompt.ids is not None
        text = _as_sampled(turn, tokenizer)
        if prefill and text.startswith(prefill):
            text = text.removeprefix(prefill)
        elif prefilled(prompt.text) and not transcript.running_text:  # the prompt has opened the reasoning
            text = text.removeprefix(THINK) if text.startswith(THINK) else END_THINK + text
        elif prefill:
            raise InputError(f"{transcript.name}: the reply {text!r:.60} does not start with `prefill`. Change that.")
        reply = tokenizer.encode(text, add_special_tokens=False)
        if len(prompt.ids) + spec.max_tokens > allowed or len(reply) > spec.max_tokens:
            break
        calls.append((prompt.ids, reply if turn.cut else [*reply, tokenizer.eos_token_id]))
    in_order = not any(turn.agent_call for turn in transcript.turns)
    return pack_forest(calls, in_order).row, len(calls) == len(turns)


def _as_sampled(turn: Turn, tokenizer: Any) -> str:
    """Transcripts hold native calls in Hermes's syntax, and the model should learn its own template's."""
    if not turn.written_calls:
        return turn.reply
    return turn.reply.partition(CALL)[0] + template_of(tokenizer, {}).as_written_calls(turn)


def fit(
    model: Any, rows: Sequence[Row], steps: int, batch_size: int, rate: float, muon: bool, seed: int, bf16: bool = False
) -> float:
    """Descend the mean loss of a batch's reply tokens. Gives that loss over the last tenth of the steps."""
    masked = model.config._attn_implementation == ATTENTION
    if masked:
        guard(model)
    on_gpu = model.device.type == "cuda"
    if on_gpu:
        model.gradient_checkpointing_enable()
    model.train()
    optimizers = _optimizers(model, rate, muon)
    schedules = [get_cosine_schedule_with_warmup(optimizer, steps // 20, steps) for optimizer in optimizers]
    rng, losses = random.Random(seed), []
    shuffled = (row for _ in count() for row in rng.sample(rows, len(rows)))
    for step in (bar := tqdm(range(steps), "fine-tuning", mininterval=2)):
        batch = list(islice(shuffled, batch_size))
        ids, depths, is_reply = (torch.cat(column).numpy() for column in zip(*batch, strict=True))
        wanted, total = np.flatnonzero(is_reply) - 1, 0.0
        for part in cut(ids, depths, wanted, PASS_TOKENS, replays=not masked):
            layout = (merged if masked else replayed)(ids, depths, wanted[part])
            with torch.autocast(model.device.type, torch.bfloat16, enabled=on_gpu or bf16):
                logits = picked_logits(model, layout)
            labels = torch.from_numpy(ids[wanted[part] + 1]).to(model.device)
            loss = torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum") / len(wanted)
            loss.backward()
            total += loss.item()
        if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise InputError(f"The gradient is not finite at step {step + 1}. Lower --lr.")
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        model.zero_grad()
        losses.append(total)
        bar.set_postfix(loss=f"{np.mean(losses[-20:]):.4f}", refresh=False)
    return float(np.mean(losses[-max(1, steps // 10) :]))


def _optimizers(model: Any, rate: float, muon: bool) -> list[torch.optim.Optimizer]:
    """Muon is for the matrices of the layers alone. AdamW takes the rest."""
    outer = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    matrices = [weight for weight in model.parameters() if muon and weight.ndim == 2 and weight not in outer]
    rest = [weight for weight in model.parameters() if not any(weight is matrix for matrix in matrices)]
    adamw = torch.optim.AdamW(rest, rate, betas=(0.9, 0.98), fused=True)
    if not muon:
        return [adamw]
    return [adamw, torch.optim.Muon(matrices, rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")]


@contextmanager
def position_gaps(model: Any, rate: float) -> Iterator[None]:
    """Within this, a share `rate` of the positions follow a gap, on average. Each forward pass draws its own.

    Only the rotary embedding sees the gaps. The attention reads the tree from the positions as they were.
    """
    if not rate:
        yield
        return
    decoder = decoder_of(model)
    if not hasattr(decoder, "rotary_emb"):
        raise InputError(f"--position-gaps needs rotary positions, which {type(model).__name__} lacks. Leave it out.")

    def spread(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if "position_ids" in kwargs:
            return args, {**kwargs, "position_ids": _with_gaps(kwargs["position_ids"], rate)}
        return (args[0], _with_gaps(args[1], rate), *args[2:]), kwargs

    with decoder.rotary_emb.register_forward_pre_hook(spread, with_kwargs=True):
        yield


def _with_gaps(positions: torch.Tensor, rate: float) -> torch.Tensor:
    count = int(positions.max()) + 1
    share = 2 * rate * torch.rand(())  # some passes have almost none, as at test time
    gaps = (torch.rand(count) < share) * torch.randint(1, LARGEST_GAP + 1, (count,))
    return positions + gaps.cumsum(0).to(positions.device)[positions]
