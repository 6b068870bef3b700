"""Reusing keys and values across the turns and rollouts of an `hf` run, through transformers' own cache."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from transformers import Cache, DynamicCache, DynamicLayer

from ragen_tasks.harness.backends.decoding import ReservedLayer

#: Families whose keys and values at a token depend only on the tokens up to it, and have one shape in every layer.
FAMILIES = frozenset(
    {"gpt_neox", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"}
)
#: Arguments of `generate` that leave it one sequence a prompt, and its cache alone.
_PLAIN_ARGUMENTS = frozenset({"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"})

PAGE = 8  # tokens
MAX_BYTES = 2 * 2**30  # kept between batches, in main memory


class _Page(NamedTuple):
    number: int
    states: torch.Tensor  # (layers, keys or values, heads, tokens, width)


def can_reuse(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether a prefix's keys and values serve every later call of `generate` with these arguments."""
    config, generation = model.config, model.generation_config
    if config.model_type not in FAMILIES or not type(model).__module__.startswith(("transformers.", "peft.")):
        return False
    weights = list(model.parameters())
    return (
        arguments.keys() <= _PLAIN_ARGUMENTS
        and generation.num_beams in (None, 1)
        and generation.cache_implementation is None
        and all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)  # no sliding window
        and (getattr(config, "rope_parameters", None) or {}).get("rope_type") not in ("dynamic", "longrope")
        and not any(adapter.is_prompt_learning for adapter in getattr(model, "peft_config", {}).values())
        and len({weight.device for weight in weights}) == 1
        and not any(weight.is_meta or hasattr(weight, "device_mesh") for weight in weights)  # offloaded or sharded
    )


class PrefixCache:
    """A trie of pages. After the tokens of pages A and B, a context that starts with A and C computes from C on."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._pages: dict[tuple[int, tuple[int, ...]], _Page] = {}  # by parent and tokens; parents come first
        self._numbers = count(1)

    def keep_only(self, prompts: Sequence[Sequence[int]]) -> None:
        """Forget what none of these prompts starts with. A round holds the next prompt of every open episode."""
        used = {page.number for prompt in prompts for page in self._path(prompt)}
        self._pages = {key: page for key, page in self._pages.items() if page.number in used}

    @torch.no_grad()
    def prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        """Compute the prompts' new pages one prompt at a time, so that no padding or common prefix is computed."""
        for prompt in prompts:
            ids = prompt[: (len(prompt) - 1) // PAGE * PAGE]
            if len(list(self._path(ids))) * PAGE < len(ids):
                cache = self.cache_for([prompt], 0)
                new = torch.tensor([ids[cache.get_seq_length() :]], device=self._model.device)
                self._model(input_ids=new, past_key_values=cache, use_cache=True, logits_to_keep=1)
                self._store(cache, 0, 0, ids)

    def cache_for(self, prompts: Sequence[Sequence[int]], reply_tokens: int) -> Cache:
        """The cache for prompts that are padded on the left, up to the first column in which one has a new token."""
        paths = [list(self._path(prompt[:-1])) for prompt in prompts]  # the last token must give logits
        width = max(map(len, prompts))
        starts = [width - len(prompt) for prompt in prompts]
        columns = min(start + PAGE * len(path) for start, path in zip(starts, paths, strict=True))
        cache = Cache(layers=[ReservedLayer(width + reply_tokens) for _ in range(self._model.config.num_hidden_layers)])
        if not columns:
            return cache
        example = next(path[0].states for path in paths if path)
        layers, _, heads, _, head_width = example.shape
        states = example.new_zeros(layers, 2, len(prompts), heads, columns, head_width)
        for row, (start, path) in enumerate(zip(starts, paths, strict=True)):
            if start < columns:
                known = torch.cat([page.states for page in path], dim=3)
                states[:, :, row, :, start:] = known[:, :, :, : columns - start]
        for layer, (keys, values) in enumerate(states):
            cache.update(keys.to(self._model.device), values.to(self._model.device), layer)
        return cache

    def add(self, cache: Cache, prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]]) -> None:
        """Keep what `generate` has left in the cache of these prompts, as far as there is room."""
        width = max(map(len, prompts))
        for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            start = width - len(prompt)
            self._store(cache, row, start, [*prompt, *reply][: max(0, cache.get_seq_length() - start)])
        # The newest go. Rounds come back to the oldest first, so dropping those would leave nothing to reuse.
        while self._pages and len(self._pages) * next(iter(self._pages.values())).states.nbytes > MAX_BYTES:
            self._pages.popitem()

    def _path(self, ids: Sequence[int]) -> Iterator[_Page]:
        """The pages that `ids` start with."""
        parent = 0
        for start in range(0, len(ids), PAGE):
            if (page := self._pages.get((parent, tuple(ids[start : start + PAGE])))) is None:
                return
            yield page
            parent = page.number

    def _store(self, cache: Any, row: int, column: int, ids: Sequence[int]) -> None:
        """Add the new pages of `ids`, which stand in this row of the cache from this column on."""
        path = list(self._path(ids))
        first, parent = PAGE * len(path), path[-1].number if path else 0
        if len(ids) - first < PAGE:
            return
        new = slice(column + first, column + len(ids))
        pairs = [torch.stack([layer.keys[row, :, new], layer.values[row, :, new]]) for layer in cache.layers]
        pages = torch.stack(pairs).cpu().split(PAGE, dim=3)
        for start, states in zip(range(first, len(ids) - PAGE + 1, PAGE), pages, strict=False):
            page = self._pages[parent, tuple(ids[start : start + PAGE])] = _Page(next(self._numbers), states.clone())
            parent = page.number
