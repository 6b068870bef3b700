"""What prompts and feedback say of the form of a reply. A change here raises the versions of the tasks that show it."""

from collections.abc import Mapping
from typing import NamedTuple


class Wording(NamedTuple):
    """Templates for `str.format`. The defaults were developed on small models, which copy whatever looks like a reply.

    So no text ends in an action, and a sample is a real action and never a placeholder. An empty text is left out.
    """

    # Games. `tag` is that of the moves, and `samples` one or two complete replies.
    reasoning: str = "You may reason first. "
    strict_reasoning: str = "First reason inside <think> tags, and close them. "
    moves: str = "{reasoning}Write your actions inside <{tag}> tags, like this: {samples}."
    moves_without_sample: str = "{reasoning}Write your actions inside <{tag}> tags."
    request: str = "Reply with {actions}, inside <{tag}> tags."
    request_without_reasoning: str = "Without any reasoning, reply with {actions}, inside <{tag}> tags."
    separator: str = " || "  # between the moves that were played
    unknown_words: str = "These are not actions: {words}."
    #: What a game shows as its sample, by its kind, if the task names none. `free` is for free text.
    samples: Mapping[str, tuple[str, ...]] = {}

    # Tasks with a list of actions. `form` is the tag around a placeholder, and `arguments` those of a user's tool.
    menu: str = "{rules} Each reply is one action, written inside its tags:"
    menu_line: str = "<{tag}> {description}{arguments}"
    only_answer: str = "{rules}"
    search_first: str = (
        "Search before you answer. For example, to learn who built a bridge, reply <search>builder of Orsa "
        "Bridge</search>. When a passage says that Ada Lunde did, reply <conclusion>Ada Lunde</conclusion>."
    )

    # Feedback.
    no_action: str = "That was no action. Reply with one, inside tags such as <{tag}>."
    no_conclusion: str = "That was no action. If it was your final answer, write it inside <conclusion> tags."
    no_answer: str = "That was no answer. Give it inside <{tag}> tags."
    truncated: str = "Your reply was cut off at the token limit, so keep it shorter."
    open_reasoning: str = "Your reply never closed its reasoning, and an action inside reasoning does not count."
    empty_tag: str = "Your <{tag}> tags were empty or not closed."
    no_tag: str = "Your reply had no <{tag}> tag."
    last_turn: str = "This is your last turn."
    last_turn_to_answer: str = "This is your last turn, so write your final answer now."
    last_turn_to_conclude: str = "This is your last turn. Write your best answer inside <conclusion> tags."

    #: Texts of a game's own, each with what is shown in its place.
    rewordings: Mapping[str, str] = {}

    def reworded(self, text: str) -> str:
        """A game's text, with `rewordings` applied."""
        for written, shown in self.rewordings.items():
            text = text.replace(written, shown)
        return text
