"""Transcripts set aside on disk, since those of a reasoning model can take gigabytes."""

import tempfile
import weakref
import zlib
from typing import NamedTuple

from ragen_tasks.episode import Transcript
from ragen_tasks.errors import InputError


class Span(NamedTuple):
    """Where a transcript lies in a spool, in bytes."""

    start: int
    size: int


class Spool:
    """A temporary file that lasts as long as this object."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close)

    def put(self, transcript: Transcript) -> Span:
        """Add a transcript at the end."""
        data = zlib.compress(transcript.model_dump_json().encode(), 1)
        try:
            self._file.seek(self._size)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Set TMPDIR to another folder.") from None
        self._size += len(data)
        return Span(self._size - len(data), len(data))

    def get(self, span: Span) -> Transcript:
        """Read a transcript back."""
        self._file.seek(span.start)
        return Transcript.model_validate_json(zlib.decompress(self._file.read(span.size)))
