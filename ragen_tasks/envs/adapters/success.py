"""The key `success`."""

import re
from collections.abc import Mapping
from typing import Any

from ragen_tasks.errors import InputError, suggest


class SuccessRule:
    """`info.KEY`, `terminated`, or the episode's total against a number, as in `reward >= 1`."""

    def __init__(self, rule: str) -> None:
        match = re.fullmatch(r"terminated|info\.(\S+)|reward *(>=?) *(-?\d+(?:\.\d+)?)", rule.strip())
        if match is None:
            raise InputError(f"success: {rule!r} is no rule. Write info.KEY, terminated, reward > N or reward >= N")
        self._key, self._comparison, self._threshold = match.groups()

    def holds(self, reward: float, terminated: bool, info: Mapping[str, Any]) -> bool:
        """The verdict after a step. `reward` is the episode's total."""
        if self._comparison:
            return reward > float(self._threshold) or (self._comparison == ">=" and reward == float(self._threshold))
        if self._key and terminated and self._key not in info:
            raise InputError(
                f"success: the episode ended with no {self._key!r} in its info. {suggest(self._key, map(str, info))} "
                "Or use another rule, such as `success: reward > 0`."
            )
        return bool(info.get(self._key)) if self._key else terminated
