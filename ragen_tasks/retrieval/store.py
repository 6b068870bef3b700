"""The folder that `verl-ext index` writes.

index.json    the manifest
probe.f32     the encoder's vector for a fixed query, by which it is recognised
vectors.f32   one little-endian float32 vector a passage, in the corpus's order
hnsw.faiss    or ivfpq.faiss: what finds candidates, for an index that is not flat
"""

import json
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Settings
from ragen_tasks.utils.atomic import replacing

IndexKind = Literal["flat", "hnsw", "ivfpq"]

MANIFEST, PROBE, VECTORS = "index.json", "probe.f32", "vectors.f32"


class Manifest(Settings):
    format_version: Literal[1, 2] = 2  # 1 has no `passage_chars`
    kind: IndexKind | None = None  # None until a build has finished
    encoder: str
    dimension: PositiveInt
    corpus: str
    passages: PositiveInt
    corpus_digest: str
    passage_chars: PositiveInt | None = None

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError):
            raise InputError(
                f"{folder} has no readable {MANIFEST}, so it is no index. Give a folder from `verl-ext index`, or a "
                "faiss file such as e5_Flat.index. Lucene (BM25) indexes open only behind Search-R1's own server."
            ) from None
        if isinstance(fields, dict) and fields.get("format_version", 1) not in (1, 2):
            raise InputError(f"{path} has format {fields['format_version']}, which needs a newer ragen-agent-eval.")
        return cls.parse(fields, str(path))

    def write(self, folder: Path) -> None:
        with replacing(folder / MANIFEST) as path:
            path.write_text(self.model_dump_json(indent=2, exclude_none=True) + "\n", encoding="utf-8")

    def stored_rows(self, folder: Path) -> int:
        path = folder / VECTORS
        return path.stat().st_size // (4 * self.dimension) if path.exists() else 0

    def vectors(self, folder: Path) -> np.ndarray:
        """The vectors written so far, mapped and not read."""
        return np.memmap(folder / VECTORS, dtype="<f4", mode="r", shape=(self.stored_rows(folder), self.dimension))


def structure_path(folder: Path, kind: str) -> Path:
    return folder / f"{kind}.faiss"
