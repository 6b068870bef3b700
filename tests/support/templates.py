"""Real models' chat templates, read from the installed `trl` package."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
#: All but trl's own variants for training.
TEMPLATE_NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))


def template_named(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer_with(name):
    """A tokenizer of single bytes with this template, or the one of this name. Each mark with a bar is special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    template = name if "{" in name else template_named(name)
    backend.add_special_tokens(re.findall(r'<\|[\w"]+\|?>|<\w+\|>|\[/?(?:TOOL_CALLS|ARGS|THINK)\]', template))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template, name_or_path=name
    )
