"""`prompt_version: 1`, the prompts of releases 0.1.0 and 0.2.0."""

from collections.abc import Mapping
from typing import Any

from ragen_tasks.episode.wording import Wording

FIRST_WORDING = Wording(
    reasoning="<think>your reasoning</think>",
    strict_reasoning="<think>your reasoning</think>",
    moves="Reply in this form: {reasoning}{form}",
    request="Think inside <think></think>, then give {actions} inside <{tag}></{tag}>.",
    request_without_reasoning="Without any reasoning, give {actions} inside <{tag}></{tag}>.",
    separator=", ",
    unknown_words="",
    samples={
        "bandit": ("the name of an arm",),
        "free": ("an action", "the next action"),
        "native": ("your move, written as the rules say",),
    },
    menu="{rules} Each reply is one action:",
    menu_line="{form} {description}",
    only_answer="{unfinished}, in this form: {form}",
    search_first="",
    no_action="That was no action. Reply with one, such as {form}.",
    no_conclusion="That was no action. Reply with one, such as {form}.",
    no_answer="That was no answer. Reply with {form}.",
    truncated="",
    open_reasoning="",
    empty_tag="",
    no_tag="",
    last_turn="",
    last_turn_to_answer="",
    last_turn_to_conclude="",
    rewordings={
        "A search lists the products that match the words in its brackets. A click follows the label in its "
        "brackets, and each page lists the clicks that it allows.": (
            "search[words] lists products. click[label] follows a label of the page, and each page lists those that "
            "it has."
        ),
        "\nActions: search only": "\nActions: search[your words]",
        "write a search, as in search[blue cotton shirt], or one of the page's clicks.": (
            "write search[words] or click[label]."
        ),
    },
)


def current_text(key: str, value: Any) -> Any:
    """The value that a built-in task's key now has, where only its wording has changed."""
    if key == "example" and (value,) == FIRST_WORDING.samples["bandit"]:
        return None
    for written, shown in FIRST_WORDING.rewordings.items() if key == "instructions" and isinstance(value, str) else ():
        value = value.replace(shown, written)
    return value


def has_first_prompts(settings: Mapping[str, Any], form: str = "{}") -> bool:
    """Whether a run was recorded before its task's prompts changed. `form` makes its settings' names from the keys."""
    has_changed = settings.get(form.format("format"), "tags") in ("tags", "tool_calls")
    return has_changed and form.format("prompt_version") not in settings


def with_first_prompts(settings: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings, by their dotted keys, with the prompts that it was trained on."""
    current = dict(settings)
    for task in (name.removeprefix("ext.kind of ") for name in settings if name.startswith("ext.kind of ")):
        if has_first_prompts(settings, form := f"ext.{{}} of {task}"):
            own = {key: current_text(key, current.pop(form.format(key), None)) for key in ("example", "instructions")}
            own |= {"prompt_version": 1, "strict": task.startswith("ragen_") and "_paper" in task}
            current |= {form.format(key): value for key, value in own.items() if value}
    return current
