"""The end of demo.sh: a few Sokoban episodes and both scores, read from lm-eval's samples in this folder."""

import json
from pathlib import Path
from statistics import fmean

from ragen_tasks.episode import Transcript


def episodes(model: str) -> list[Transcript]:
    [path] = Path("scores", model).glob("*/samples_*.jsonl")
    rows = map(json.loads, path.read_bytes().splitlines())
    return [Transcript.model_validate_json(text) for row in rows for text in row["filtered_resps"]]


for episode in episodes("pusher")[:3]:
    boards = [episode.prompt, *(turn.observation for turn in episode.turns)]
    moves = " | ".join(" ".join(turn.actions) for turn in episode.turns)
    print(f"\nBoard {episode.instance}, {'solved' if episode.success else 'not solved'}: {moves}")
    for rows in zip(*map(str.splitlines, boards), strict=True):
        print("   ".join(rows))

before, after = (fmean(episode.success for episode in episodes(model)) for model in ("before", "after"))
print(f"\nEvery episode is in {Path('report.html').absolute()}")
print(f"success_rate before {before:.3f} after {after:.3f}")
