"""What went wrong in reading a user's file or folder, gathered so that one run tells all of it."""

import logging
from dataclasses import dataclass, field

from ragen_tasks.errors import InputError

logger = logging.getLogger(__name__)

#: How many findings of a kind are named.
SHOWN = 5


class EmptyRowError(InputError):
    """A row lacks its question, its answer or its text. It is skipped, whereas any other error refuses the file."""


@dataclass
class Findings:
    """Warnings, rows that were skipped, and faults that refuse the file."""

    warnings: list[str] = field(default_factory=list)
    skipped: int = 0
    first_skipped: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        """Note something that does not change what is read."""
        self.warnings.append(message)

    def skip(self, message: str) -> None:
        """Note a row that is left out. `message` gives its place and the reason."""
        self.skipped += 1
        if self.skipped <= SHOWN:
            self.first_skipped.append(message)

    def refuse(self, message: str) -> None:
        """Note a fault. Reading goes on until there are enough of them to show."""
        self.faults.append(message)
        if len(self.faults) >= SHOWN:
            raise InputError("\n".join([*self.faults, "Reading stopped here."]))

    def check(self, source: str, kept: int, max_share: float) -> None:
        """Refuse `source` if it has a fault, or if more than `max_share` of its rows were skipped."""
        total = kept + self.skipped
        if self.faults:
            raise InputError("\n".join(self.faults + self.first_skipped))
        if self.skipped and not kept:
            others = f" Nor can the next {self.skipped - 1:,} be used." if self.skipped > 1 else ""
            raise InputError(self.first_skipped[0] + others)
        if self.skipped > max_share * total:
            limit = f"{source}: {self.skipped:,} of {total:,} cannot be used, and the limit is {max_share:.0%}."
            raise InputError("\n".join([limit, *self.first_skipped]))

    def log(self, source: str) -> None:
        """Tell the user."""
        for message in self.warnings:
            logger.warning("%s", message)
        if self.skipped:
            more = ["..."] if self.skipped > SHOWN else []
            logger.warning("Skipped %d in %s:\n%s", self.skipped, source, "\n".join(self.first_skipped + more))
