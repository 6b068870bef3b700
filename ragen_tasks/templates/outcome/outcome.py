"""The score of an episode, in evaluation and in training."""

import re
from typing import Any

from ragen_tasks.episode import Transcript


def closeness(transcript: Transcript, instance: dict[str, Any]) -> float:
    """1, which is a success, within the question's tolerance. Beyond it, less the further off the answer is."""
    number = re.fullmatch(r"\d+(\.\d+)?", (transcript.answer or "").replace(",", ""))
    if number is None:
        return 0.0
    error = abs(float(number[0]) - float(instance["answers"][0]))
    tolerance = float(instance["row"]["tolerance"])  # "row" has the other columns of the question file
    return 1.0 if error <= tolerance else tolerance / error
