"""The files of a run's episodes, which `ragen-tasks report` shows."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ragen_tasks.episode import Transcript
from ragen_tasks.utils.atomic import replacing
from verl_ext.trainer.batches import read_tensors
from verl_ext.trainer.record import EpisodeRecord


def turn_advantages(partition_id: str, kept: Mapping[str, EpisodeRecord]) -> dict[str, list[float]]:
    """For each episode, by its key, the mean over each reply's tokens of the advantage that the update gets."""
    means = {}
    for key, fields in read_tensors(partition_id, list(kept), ["advantages"]).items():
        spans = zip(kept[key].reply_starts, kept[key].reply_tokens, strict=True)
        replies = [fields["advantages"][start : start + length] for start, length in spans]
        means[key] = [round(float(reply.mean()), 6) if len(reply) else 0.0 for reply in replies]
    return means


def write_transcripts(
    path: Path, episodes: Iterable[tuple[str, Transcript]], advantages: Mapping[str, Sequence[float]] | None = None
) -> None:
    """Write a JSON line for each key's episode. In training, one that has no `advantages` was not kept."""
    lines = []
    for key, transcript in episodes:
        fields = transcript.model_dump(mode="json")
        if advantages is not None:
            fields["training"] = {"kept": key in advantages, "advantages": advantages.get(key, [])}
        lines.append(json.dumps(fields, separators=(",", ":")) + "\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text("".join(lines), "utf-8")
