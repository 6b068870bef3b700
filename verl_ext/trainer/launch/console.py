"""The console of a training run: our own lines and a progress bar, while all output goes to a log file."""

import atexit
import io
import re
import sys
import threading
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn
from rich.text import Text

from verl_ext.trainer.monitoring.lines import END, PREFIX, STEP, WARNING

LOG_NAME = "train.log"

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_RAYS_ADDITIONS = re.compile(r"^\([^()]*pid=[^()]*\) | ?\[repeated \d+x across cluster\].*")
_LINK_TO_WANDB = re.compile(r"wandb: .*View run at")


def show(console: Console, line: str) -> None:
    """Print one of our lines. A warning stands out."""
    console.print(Text(line, "bold yellow" if line.startswith(PREFIX + WARNING) else ""), soft_wrap=True)


class QuietConsole:
    """Takes the place of this process's streams, to which Ray sends what its workers print."""

    def __init__(self, log_path: Path) -> None:
        self._log = log_path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
        self._console = Console(file=sys.stdout)
        self._bar = Progress(
            *Progress.get_default_columns()[:2],
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            Progress.get_default_columns()[-1],
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        )
        self._steps: TaskID = self._bar.add_task("Starting verl's workers", total=None)
        self._streams: tuple[TextIO, TextIO] = sys.stdout, sys.stderr
        self._warned: set[str] = set()
        self._ended = threading.Event()

    def open(self) -> None:
        """From now on, only our own lines reach the terminal."""
        self._bar.start()
        atexit.register(self._bar.stop)  # after Ctrl-C too, the terminal gets its cursor back
        sys.stdout, sys.stderr = _Lines(self, sys.stdout), _Lines(self, sys.stderr)

    def close(self, patience: float) -> None:
        """Wait that many seconds at most for the trainer's last line, which Ray forwards with a delay."""
        self._ended.wait(patience)
        self._bar.stop()

    def restore_stderr(self) -> None:
        """Let Python's last words through."""
        sys.stderr = self._streams[1]

    def take(self, line: str) -> None:
        """Log a line, and show it if it is ours."""
        plain = _COLOURS.sub("", line)
        self._log.write(f"{plain}\n")
        text = _RAYS_ADDITIONS.sub("", plain)
        if _LINK_TO_WANDB.match(text):
            show(self._console, text)
        if not text.startswith(PREFIX) or text in self._warned:
            return
        if text.startswith(PREFIX + WARNING):
            self._warned.add(text)
        if step := STEP.match(text.removeprefix(PREFIX)):
            self._bar.update(self._steps, description="Training", completed=int(step[1]), total=int(step[2]))
        show(self._console, text)
        if text.startswith(PREFIX + END):
            self._ended.set()


class _Lines(io.TextIOBase):
    """A stream that hands on whole lines."""

    def __init__(self, console: QuietConsole, replaced: TextIO) -> None:
        self._console, self._replaced = console, replaced
        self._unfinished = ""
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        with self._lock:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            for line in lines:
                self._console.take(line)
        return len(text)

    def fileno(self) -> int:
        return self._replaced.fileno()  # Ray has Python report a crash there
