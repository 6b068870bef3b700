"""Between an episode's messages and a rollout server's token ids."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ragen_tasks.episode import Episode, Message
from ragen_tasks.episode.replies import prefilled
from ragen_tasks.episode.text import PLAIN_STOP, plain_prompt
from ragen_tasks.errors import InputError

#: (prompt ids, sampling parameters) -> verl's TokenOutput
Generate = Callable[[list[int], dict[str, Any]], Awaitable[Any]]


class Prompt(NamedTuple):
    ids: list[int]
    prefill: str  # the start of the reply, where the chat template wrote one


class Reply(NamedTuple):
    text: str
    ids: list[int]  # exactly as sampled
    log_probs: list[float]
    weight_versions: list[int | None]


class Prompter:
    """Encodes each context from its text, as lm-eval does, so that both hosts show the model the same tokens.

    An earlier reply may therefore be encoded otherwise than it was sampled. `pack` then branches, and trains the
    sampled ids.
    """

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any]) -> None:
        self._tokenizer, self._template_kwargs = tokenizer, template_kwargs

    def encode(self, messages: Sequence[Message]) -> Prompt:
        if not self._tokenizer.chat_template:
            return Prompt(self._tokenizer.encode(plain_prompt(messages)), "")
        text = self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **self._template_kwargs
        )
        return Prompt(self._tokenizer.encode(text, add_special_tokens=False), prefilled(text))

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def check_tags(self, tags: Sequence[str]) -> None:
        for tag in (f"<{slash}{name}>" for name in ("think", *tags) for slash in ("", "/")):
            if tag not in (back := self.decode(self._tokenizer.encode(tag, add_special_tokens=False))):
                raise InputError(
                    f"The model's tokenizer decodes {tag} as {back!r}, so no action could be read. "
                    "Add tags to a tokenizer as ordinary tokens, not as special ones."
                )

    async def sample(
        self, generate: Generate, episode: Episode, prompt: Prompt, params: Mapping[str, Any], max_tokens: int
    ) -> Reply:
        """Sample one reply. Stop strings only save tokens: where one falls inside reasoning, sampling goes on."""
        closing_tags = [f"</{tag}>" for tag in episode.tags]
        plain = not self._tokenizer.chat_template
        stop = [*closing_tags, PLAIN_STOP] if plain else closing_tags
        ids: list[int] = []
        log_probs: list[float] = []
        versions: list[int | None] = []
        while True:
            request = {**params, "stop": stop, "max_tokens": max_tokens - len(ids)}
            if "seed" in params:
                request["seed"] += len(ids)
            output = await generate(prompt.ids + ids, request)
            if output.stop_reason == "aborted" or not output.token_ids:
                raise RuntimeError(f"The rollout server gave no reply (stop reason: {output.stop_reason}).")
            ids += output.token_ids
            log_probs += output.log_probs or []
            versions += [output.extra_fields.get(f"{bound}_global_steps") for bound in ("min", "max")]
            text = prompt.prefill + self.decode(ids)
            # The server reports a stop string, an end token and a cut alike, so tell them apart by the tokens.
            new_text = self.decode(output.token_ids)
            ended = ids[-1] in self._tokenizer.all_special_ids
            stopped_at_tag = not ended and any(tag in new_text for tag in closing_tags)
            if not stopped_at_tag or len(ids) >= max_tokens or episode.is_complete(text):
                return Reply(text.partition(PLAIN_STOP)[0] if plain else text, ids, log_probs, versions)
