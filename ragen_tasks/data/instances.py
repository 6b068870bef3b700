"""What makes two instances the same, so that none that is validated on is trained on."""

import json
from collections.abc import Mapping
from typing import Any


def normal_form(text: str) -> str:
    """Letter case, spacing and a final question mark do not tell two questions apart."""
    return " ".join(text.casefold().split()).rstrip("? ")


def questions_of(instance: Mapping[str, Any]) -> list[str]:
    """Those that identify it. Synthetic questions do not, since they differ by their own passages."""
    if "question" not in instance or "passages" in instance:
        return []
    return [normal_form(part["question"]) for part in instance.get("objectives") or [instance]]


def contents(instance: Mapping[str, Any]) -> list[str]:
    """Its questions, or else all of it but its name."""
    unnamed = {name: value for name, value in instance.items() if name != "id"}
    return questions_of(instance) or [json.dumps(unnamed or instance, sort_keys=True)]
