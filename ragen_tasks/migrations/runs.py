"""The results, transcripts and entries of release 0.1.0."""

from collections.abc import Mapping
from typing import Any

from ragen_tasks.episode.transcript import Check, Transcript
from ragen_tasks.migrations.task_keys import recorded_settings
from ragen_tasks.utils.secrets import hide, secrets_in

_QUESTION_TOOLS = ("plan", "think", "search", "backtrack", "summary", "conclusion")


def update_record(record: dict[str, Any]) -> None:
    """A task's record in a results file. `base_version` is that of the built-in tasks, where it was another."""
    if "memory" not in record["settings"]:
        record |= {"settings": recorded_settings(record["settings"]), "base_version": 1}


def update_transcript(transcript: Transcript, instance: Mapping[str, Any], base_url: str = "") -> None:
    """They name no kind, tools or checks, which their metrics and instance give away. Their errors hold URLs' keys."""
    if transcript.kind is not None:
        return
    transcript.failure = transcript.failure and hide(transcript.failure, secrets_in(base_url))
    if "pops" in transcript.metrics:
        transcript.kind, transcript.tools = "agentic_rag", list(_QUESTION_TOOLS)
    elif "purchased" in transcript.metrics:
        transcript.kind = "webshop"
    if isinstance(instance.get("answers"), list):
        wanted, got = " | ".join(map(str, instance["answers"])), transcript.answer or ""
        transcript.checks = [Check(name="exact match", wanted=wanted, got=got, met=transcript.success)]


def has_context_hashes(format_version: int, task_version: int) -> bool:
    """Entries of format 1 have none. They are all of version 1 of their tasks."""
    return format_version > 1 or task_version > 1
