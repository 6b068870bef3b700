"""Between an episode and its memory rule: what the rule is shown, and how its edits and notes are recorded."""

import re
from typing import Any

from ragen_tasks.episode.chat.reasoning import END_THINK, THINK, after_reasoning, with_think_tags
from ragen_tasks.episode.formats import Format
from ragen_tasks.episode.formats.base import Reading
from ragen_tasks.episode.memory import MEMORIES, Edit, Memory, Request
from ragen_tasks.episode.tool import NAME
from ragen_tasks.episode.transcript import REMOVED, ToolCall, Transcript, Turn
from ragen_tasks.user_code.blame import BadResult


class Editor:
    """A user's rule sees copies of the turns, so only the `Edit` that it returns can change a context."""

    def __init__(self, memory: Memory, syntax: Format, transcript: Transcript) -> None:
        self._memory, self._format, self._transcript = memory, syntax, transcript
        self._copies: list[Turn] | None = None if type(memory) in MEMORIES.values() else []

    def edit(self) -> tuple[dict[str, Any], Request | None]:
        """The fields of the latest turn that record the rule's edit, and its request."""
        seen, number = self._transcript, len(self._transcript.turns) - 1
        shown = seen.view(number)
        under = list(shown)
        if self._copies is not None:  # the turn before has been amended since it was copied
            self._copies[-1:] = [turn.model_copy(deep=True) for turn in seen.turns[max(len(self._copies) - 1, 0) :]]
            seen = seen.model_copy(update={"turns": self._copies})
            shown = seen.view(number)
        edit = self._memory.edit(list(shown.values()), seen.turns[-1])
        return self._recorded(edit, under, number), self._escaped(edit.asks)

    def _recorded(self, edit: Edit, under: list[int], number: int) -> dict[str, Any]:
        if not isinstance(edit, Edit) or edit.pops < 0 or (edit.pops_result and not under):
            raise BadResult(f"the memory rule gave {edit!r}, which is no `Edit` of {len(under)} earlier turns")
        numbers = [*under[: max(len(under) - edit.pops, 0)], number]
        try:
            dropped = [numbers[place] for place in edit.drops]
            replaced = {numbers[place]: self._format.escape(text) or REMOVED for place, text in edit.replaces.items()}
        except IndexError:
            raise BadResult(f"the memory rule gave {edit!r}, and the context has {len(numbers)} turns") from None
        pops = {"popped": int(edit.pops), "popped_result": bool(edit.pops_result)}
        return {**pops, "dropped": dropped, "replaced": replaced}

    def _escaped(self, request: Request | None) -> Request | None:
        if request is None:
            return None
        if not (isinstance(request, Request) and re.fullmatch(NAME, request.tag)):
            raise BadResult(f"the memory rule asks {request!r}. Give a `Request`, whose tag is one word")
        return request._replace(text=self._format.escape(request.text, keep=[request.tag]))

    def read_note(self, reply: str, tag: str) -> Reading:
        """A reply that was asked for. Without the tag all of it is the note, so that what it says is not lost."""
        reply = with_think_tags(reply)
        said = (after_reasoning(reply) or "").strip() or reply.replace(THINK, "").replace(END_THINK, "")
        tagged = [text for text in re.findall(rf"<{tag}>(.*?)(?:</{tag}>|\Z)", said, re.S | re.I) if text.strip()]
        note = (tagged[0] if tagged else said).strip()
        kept = as_note(tag, self._format.escape(note, keep=self._format.tags))
        if tagged or (note and not self._format.is_complete(said)):
            return Reading(kept, [ToolCall(name=tag, arguments={"text": note})])
        return Reading(kept, feedback=f"That reply was taken as your {tag}, so no action was carried out.")


def as_note(tag: str, text: str) -> str:
    """The reply to a `Request`, in any format."""
    return f"<{tag}>{text}</{tag}>"
