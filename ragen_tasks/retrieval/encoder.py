"""E5's embeddings. Importing this module imports torch."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer
from transformers.utils import cached_file

from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.base import Passage

logger = logging.getLogger(__name__)

MAX_TOKENS = 256  # as in Search-R1, whose indexes must stay valid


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
        _check_family(self.name)
        self._model = model.to(self.device).eval()
        self.dimension: int = model.config.hidden_size

    def queries(self, queries: Sequence[str]) -> np.ndarray:
        return self._encode([f"query: {query}" for query in queries])

    def passages(self, passages: Sequence[Passage]) -> np.ndarray:
        return self._encode([f"passage: {passage.contents}" for passage in passages])

    def probe(self) -> np.ndarray:
        """A vector by which an index recognises this encoder. Stored indexes depend on its text."""
        return self.queries(["Which river flows through Vienna, and how long was it in 1984?"])[0]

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


def _check_family(name: str) -> None:
    """Another family's model would run, and rank badly without a word."""
    try:
        pooling = json.loads(Path(cached_file(name, "1_Pooling/config.json")).read_bytes())
    except OSError:
        pooling = {}
    if not pooling.get("pooling_mode_mean_tokens", pooling.get("pooling_mode", "mean") == "mean"):
        raise InputError(f"The encoder {name} does not use mean pooling. Choose an E5 model: intfloat/e5-base-v2.")
    if "e5" not in name.lower() or "instruct" in name.lower():
        logger.warning('The encoder %s gets the prefixes "query: " and "passage: ", which suit plain E5 models.', name)
