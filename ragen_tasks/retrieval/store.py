"""The folder that `verl-ext index` writes.

index.json    the manifest
probe.f32     the encoder's vector for a fixed query, by which it is recognised
vectors.f32   one little-endian float32 vector a passage, in the corpus's order
hnsw.faiss    or ivfpq.faiss: what finds candidates, for an index that is not flat
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from ragen_tasks.data.corpus import Corpus
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Settings
from ragen_tasks.utils.atomic import replacing

Kind = Literal["flat", "hnsw", "ivfpq"]

MANIFEST, PROBE, VECTORS = "index.json", "probe.f32", "vectors.f32"


class Manifest(Settings):
    format_version: Literal[1, 2] = 1  # 2 has `passage_chars`
    kind: Kind | None = None  # None until a build has finished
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
        absent = set() if self.passage_chars else {"passage_chars"}
        with replacing(folder / MANIFEST) as path:
            path.write_text(self.model_dump_json(indent=2, exclude=absent) + "\n", encoding="utf-8")

    def check_corpus(self, corpus: Corpus, folder: Path) -> None:
        if corpus.digest != self.corpus_digest:
            raise InputError(
                f"The index {folder} was built from other passages ({self.passages:,} in {self.corpus}) than "
                f"{corpus.name} holds now ({len(corpus):,}). Give that corpus, or index this one into a new folder."
            )

    def check_encoder(self, name: str, fits: Callable[[np.ndarray], bool], folder: Path) -> None:
        """Judge by a vector, since a model can move to another name, and another model can take its name."""
        recorded = np.fromfile(folder / PROBE, dtype="<f4") if (folder / PROBE).is_file() else np.empty(0)
        if not fits(recorded):
            raise InputError(
                f"The index {folder} was built with the encoder {self.encoder}, and {name} gives other vectors now. "
                "Use the encoder that built it, or delete the index and build it again."
            )

    def stored_rows(self, folder: Path) -> int:
        path = folder / VECTORS
        return path.stat().st_size // (4 * self.dimension) if path.exists() else 0

    def vectors(self, folder: Path) -> np.ndarray:
        """The vectors written so far, mapped and not read."""
        return np.memmap(folder / VECTORS, dtype="<f4", mode="r", shape=(self.stored_rows(folder), self.dimension))


def structure_path(folder: Path, kind: str) -> Path:
    return folder / f"{kind}.faiss"
