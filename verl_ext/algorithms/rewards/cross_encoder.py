"""A reranking model as the judge."""

from collections.abc import Sequence

import torch
from cachetools import LRUCache
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Passage
from verl_ext.algorithms.rewards.cases import PassageCase
from verl_ext.algorithms.rewards.local import LocalJudge
from verl_ext.algorithms.rewards.settings import RewardSettings

_BATCH_SIZE = 16
_MAX_TOKENS = 256
# Rerankers' logits reach about -11 and 11. Undivided, their sigmoid would call nearly every passage 0 or 1.
_TEMPERATURE = 4.0

_Judged = tuple[str, Passage]


class CrossEncoderJudge(LocalJudge):
    """Rates each passage against the question, on the CPU: Ray gives the processes that play episodes no GPU."""

    def __init__(self, model: str) -> None:
        try:
            if AutoConfig.from_pretrained(model).num_labels != 1:  # before its weights, which may be an LLM's
                raise ValueError("it does not give one score.")
            self._tokenizer = AutoTokenizer.from_pretrained(model, split_special_tokens=True)  # "[SEP]" stays text
            self._model, loading = AutoModelForSequenceClassification.from_pretrained(
                model, dtype=torch.float32, output_loading_info=True
            )
            if loading["missing_keys"]:  # transformers has made them up
                raise ValueError(f"it has no weights for {min(loading['missing_keys'])}.")
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot load the judge {model}: {error}\n"
                f"Set ext.rewards.reranker to a model with one output, such as {RewardSettings().reranker}."
            ) from None
        self._cache: LRUCache[_Judged, float] = LRUCache(maxsize=16384)

    def relevance(self, cases: Sequence[PassageCase]) -> list[list[float]]:
        pairs = dict.fromkeys((case.question, passage) for case in cases for passage in case.passages)
        scores = {pair: self._cache[pair] for pair in pairs if pair in self._cache}
        new = sorted((pair for pair in pairs if pair not in scores), key=lambda pair: len(pair[1].text))
        for start in range(0, len(new), _BATCH_SIZE):
            batch = new[start : start + _BATCH_SIZE]
            scores.update(zip(batch, self._score(batch), strict=True))
        self._cache.update(scores)
        return [[scores[case.question, passage] for passage in case.passages] for case in cases]

    @torch.inference_mode()
    def _score(self, pairs: Sequence[_Judged]) -> list[float]:
        inputs = self._tokenizer(
            [question for question, _ in pairs],
            [f"{passage.title}. {passage.text}" if passage.title else passage.text for _, passage in pairs],
            padding=True,
            truncation=True,
            max_length=_MAX_TOKENS,
            return_tensors="pt",
        )
        return torch.sigmoid(self._model(**inputs).logits[:, 0] / _TEMPERATURE).tolist()
