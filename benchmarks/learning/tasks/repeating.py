"""Three memory rules that repeat the query after its passage, as reminder.py does the question."""

from ragen_tasks.episode.memory import CompactMemory, FullMemory, StackMemory


class _Repeating:
    def edit(self, stack, turn):
        edit = super().edit(stack, turn)
        if not turn.calls:
            return edit
        return edit._replace(replaces={len(stack): f"{turn.observation}\n\nQuestion: {turn.calls[0].text}"})


class Full(_Repeating, FullMemory):
    pass


class Compact(_Repeating, CompactMemory):
    pass


class Stack(_Repeating, StackMemory):
    pass
