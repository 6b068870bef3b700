"""Embeddings by mean pooling, as E5 makes them. Importing this module imports torch."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer
from transformers.utils import cached_file

from ragen_tasks.data.passages import Passage
from ragen_tasks.errors import InputError

MAX_TOKENS = 256  # as in Search-R1, whose indexes must stay valid
_E5_PREFIXES = ("query: ", "passage: ")


class Encoder:
    """The mean of a model's last states over a text with its prefix, at unit length."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        folder = Path(name).expanduser()
        self.name = str(folder.resolve()) if folder.is_dir() else name
        self.device = _device(device)
        on_cpu = self.device.type == "cpu"
        self._batch_size = 16 if on_cpu else 512
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(self.name, split_special_tokens=True)
            model = AutoModel.from_pretrained(self.name, dtype=torch.float32 if on_cpu else torch.float16)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the encoder {name!r}. Give a hub name or a folder. {error}") from None
        _check_pooling(self.name)
        self.prefixes = _prefixes(self.name)  # of queries and of passages
        self._model = model.to(self.device).eval()
        self.dimension: int = model.config.hidden_size

    def queries(self, queries: Sequence[str]) -> np.ndarray:
        return self._encode([self.prefixes[0] + query for query in queries])

    def passages(self, passages: Sequence[Passage]) -> np.ndarray:
        return self._encode([self.prefixes[1] + passage.contents for passage in passages])

    def probe(self) -> np.ndarray:
        """A vector by which an index recognises this encoder. Stored indexes depend on its text."""
        return self.queries(["Which river flows through Vienna, and how long was it in 1984?"])[0]

    def fit_to(self, probe: np.ndarray) -> bool:
        """Whether it made an index's probe. It takes E5's prefixes if those did, as for a folder that was renamed."""
        for self.prefixes in dict.fromkeys([self.prefixes, _E5_PREFIXES]):  # noqa: B020
            if probe.shape == (self.dimension,) and probe @ self.probe() > 0.999:  # half precision stays above this
                return True
        return False

    @torch.inference_mode()
    def _encode(self, texts: list[str]) -> np.ndarray:
        ids = self._tokenizer(texts, truncation=True, max_length=MAX_TOKENS)["input_ids"]
        order = np.argsort([len(row) for row in ids], kind="stable")  # like lengths waste the least on padding
        vectors = np.empty((len(texts), self.dimension), dtype=np.float32)
        for start in range(0, len(texts), self._batch_size):
            rows = order[start : start + self._batch_size]
            batch = self._tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt").to(self.device)
            states = self._model(**batch).last_hidden_state.float()
            total = states.masked_fill(batch["attention_mask"][..., None] == 0, 0).sum(dim=1)
            vectors[rows] = torch.nn.functional.normalize(total, dim=1).cpu().numpy()
        if not np.isfinite(vectors).all():
            raise InputError(f"The encoder {self.name} gives vectors that are not finite on {self.device}.")
        return vectors


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise InputError(f"The device {name!r} cannot be used ({error}). Give cpu, or one such as cuda:0.") from None


def _file_of(name: str, file: str) -> str:
    try:
        return Path(cached_file(name, file)).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _check_pooling(name: str) -> None:
    """Another family's model would run, and rank badly without a word."""
    pooling = json.loads(_file_of(name, "1_Pooling/config.json") or "{}")
    if not pooling.get("pooling_mode_mean_tokens", pooling.get("pooling_mode", "mean") == "mean"):
        raise InputError(f"The encoder {name} does not use mean pooling. Choose an E5 model: intfloat/e5-base-v2.")


def _prefixes(name: str) -> tuple[str, str]:
    """Those that the model declares; else E5's, if its name or its card speaks for them; else none."""
    prompts = json.loads(_file_of(name, "config_sentence_transformers.json") or "{}").get("prompts") or {}
    if any(prompts.values()):
        return prompts.get("query", ""), prompts.get("passage") or prompts.get("document", "")
    words = re.findall(r"[a-z0-9]+", name.lower())
    if "instruct" in words and "e5" in words:
        raise InputError(f"The encoder {name} needs an instruction with each query. Choose intfloat/e5-base-v2.")
    is_e5 = "e5" in words or all(prefix in _file_of(name, "README.md") for prefix in _E5_PREFIXES)
    return _E5_PREFIXES if is_e5 else ("", "")
