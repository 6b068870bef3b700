"""A tool and an outcome for ledger.yaml."""

import operator
from typing import Any, Literal

from ragen_tasks.episode import Transcript

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(left: float, operation: Literal["+", "-", "*", "/"], right: float) -> str:
    """Does one step of arithmetic.

    Args:
        left: The first number.
        operation: What to do with them.
        right: The second number.
    """
    return f"{_OPERATIONS[operation](left, right):g}"


def close_enough(transcript: Transcript, instance: dict[str, Any]) -> float:
    """1 within the question's tolerance, which is a column of its file, and 0.1 for any other number."""
    try:
        error = abs(float(transcript.answer or "") - float(instance["answers"][0]))
    except ValueError:
        return 0.0
    return 1.0 if error <= float(instance["row"]["tolerance"]) else 0.1
