"""Repeats the question after a passage, where a model of 135M parameters reads it far better."""

from ragen_tasks.episode import Edit, Memory


class Reminder(Memory):
    def __init__(self, settings, opening):
        super().__init__(settings, opening)
        self._question = opening.essentials["question"]

    def edit(self, stack, turn):
        return Edit(replaces={len(stack): f"{turn.observation}\n\nQuestion: {self._question}"} if turn.calls else {})
