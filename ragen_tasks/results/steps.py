"""A training run's metrics, as a line of JSON for each step."""

import logging
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ragen_tasks.data.text import reading
from ragen_tasks.errors import InputError

logger = logging.getLogger(__name__)

STEPS_FILE = "steps.jsonl"


class Step(BaseModel):
    """A stored format. A metric that is not finite is stored as null."""

    format_version: Literal[1] = 1
    step: int
    metrics: dict[str, float | None]
    warnings: list[str] = []


def append_step(folder: Path, step: Step) -> None:
    """Add to the file in a run's folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / STEPS_FILE).open("a", encoding="utf-8") as file:
        file.write(step.model_dump_json() + "\n")


def read_steps(folder: Path) -> list[Step]:
    """In order. A resumed run repeats steps, and what it wrote replaces those and all later ones."""
    path, steps = folder / STEPS_FILE, list[Step]()
    if not path.is_file():
        return []
    with reading(path), path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                step = Step.model_validate_json(line)
            except ValidationError as error:
                if error.errors()[0]["loc"] == ("format_version",):
                    raise InputError(f"{path} is from a later release. Upgrade this package.") from None
                logger.warning("%s, line %d is left out: it is incomplete, or no step's metrics.", path, number)
                continue
            while steps and steps[-1].step >= step.step:
                steps.pop()
            steps.append(step)
    return steps
