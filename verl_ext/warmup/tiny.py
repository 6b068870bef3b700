"""A tokenizer and a model from nothing, small enough to train on a CPU."""

from collections.abc import Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from ragen_tasks.episode import Transcript
from verl_ext.popmask.attention import ATTENTION

_PAD, _REPLY, _END = "<|pad|>", "<|reply|>", "<|end|>"
# Of a tool it shows only the name: such a model learns what a tool does from the teacher, and cannot read a schema.
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{{ '\\n' if loop.last else ' ' }}{% endfor %}"
    "{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '' if loop.first else '\\n' }}"
    "{{ '<tool_call>\\n' ~ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}"
    "{{ '\\n</tool_call>' }}{% endfor %}"
    "{% if m.role == 'assistant' %}<|end|>"
    "{% elif m.role == 'tool' and not loop.last and loop.nextitem.role == 'tool' %}{{ '\\n' }}"
    "{% else %}<|reply|>{% endif %}{% endfor %}"
)
_CALL_SYNTAX = r'<tool_call>\n\{"name": "|", "arguments": \{"|": "|"?\}\}\n</tool_call>'
# No token spans two of these pieces: a call's syntax, a tag, a word, or any other character, as a cell of a board.
_PIECES = Regex(_CALL_SYNTAX + r"|</?[A-Za-z]+>| ?\|\|| ?\[\d+\]| ?[A-Z]?[a-z]+| ?\S|\s")
#: A token is made of what occurs in this share of the episodes, so that no instance's own words become one.
_COMMON = 0.02


def new_tokenizer(transcripts: Sequence[Transcript]) -> Any:
    """Byte-level, so it encodes any text."""
    split = pre_tokenizers.Split(_PIECES, "isolated")
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()

    def pieces(transcript: Transcript) -> set[str]:
        texts = [transcript.prompt, *(text for turn in transcript.turns for text in (turn.reply, turn.observation))]
        return {piece for text in texts for piece, _ in split.pre_tokenize_str(text)}

    trainer = trainers.BpeTrainer(
        vocab_size=4096,
        min_frequency=max(1, round(_COMMON * len(transcripts))),
        special_tokens=[_PAD, _REPLY, _END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator((piece for transcript in transcripts for piece in pieces(transcript)), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, pad_token=_PAD, chat_template=_TEMPLATE)


def new_model(tokenizer: Any, width: int, layers: int, context: int, rope_theta: float = 100.0) -> Any:
    """A Llama: for a Qwen2, transformers would put that family's own tokenizer in the place of ours."""
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=8 * width // 3,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=context,
        rope_parameters={"rope_type": "default", "rope_theta": rope_theta},  # low by default: contexts are short
        tie_word_embeddings=True,
        initializer_range=0.06,  # the usual 0.02 suits models ten times as wide, and these then learn slowly
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation=ATTENTION)
