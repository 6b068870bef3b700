"""Transcripts set aside on disk, since those of a reasoning model can take gigabytes."""

import os
import tempfile
import weakref
import zlib
from typing import NamedTuple

from ragen_tasks.episode import Transcript
from ragen_tasks.utils.atomic import os_errors_as


class Span(NamedTuple):
    """Where a transcript lies in a spool, in bytes."""

    start: int
    size: int


class Spool:
    """A temporary file that lasts as long as this object."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, transcript: Transcript) -> Span:
        """Add a transcript at the end."""
        data = zlib.compress(transcript.model_dump_json().encode(), 1)
        with os_errors_as(f"Cannot write to {tempfile.gettempdir()}", "Set TMPDIR to another folder."):
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        return Span(start, len(data))

    def get(self, span: Span) -> Transcript:
        """Read a transcript back."""
        self._file.seek(span.start)
        return Transcript.model_validate_json(zlib.decompress(self._file.read(span.size)))
