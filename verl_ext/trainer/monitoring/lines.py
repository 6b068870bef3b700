"""What a run says to the person who watches it. Each line starts with `PREFIX`, by which the console knows it."""

import logging
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from ragen_tasks.episode import Transcript

PREFIX = "verl_ext: "
WARNING = "WARNING: "
END = "the run has ended"
STEP = re.compile(r"step +(\d+)/(\d+)")
#: Set in Ray's workers while the console shows only our lines.
QUIET_VARIABLE = "VERL_EXT_QUIET"

#: For each figure of a step's line: its label, its metric and its format.
_FIGURES = (
    ("success", "ext/success_rate", "4.0%"),
    ("return", "ext/reward", "6.3f"),
    ("entropy", "ext/token_entropy", ".3f"),
    ("grad norm", "ext/grad_norm", "6.3f"),
    ("kept", "ext/kept_fraction", "4.0%"),
    ("staleness", "ext/staleness", ".1f"),
    ("teacher", "actor/distillation/loss", ".3f"),
    ("gap", "ext/logprob_gap_max", ".1e"),
)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_TURNS_SHOWN, _LINES_SHOWN, _WIDTH = 6, 8, 100


def say(text: str) -> None:
    """Print `text` so that it reaches the console."""
    print(_marked(text), flush=True)


def step_line(step: int, steps: int, metrics: Mapping[str, float], seconds: float) -> str:
    """The few figures of a step that one watches.

    >>> step_line(7, 200, {"ext/success_rate": 0.25, "ext/logprob_gap_max": 3e-6}, 12.34)
    'step   7/200  success  25%  gap 3.0e-06  12.3 s'
    """
    figures = [f"{label} {metrics[name]:{form}}" for label, name, form in _FIGURES if name in metrics]
    if failed := metrics.get("ext/failed_episodes"):
        figures.append(f"failed {failed:.0f}")
    return "  ".join([f"step {step:{len(str(steps))}}/{steps}", *figures, f"{seconds:.1f} s"])


def episode_lines(transcript: Transcript) -> str:
    """The end of an episode's prompt and its turns, shortened to a screen."""
    outcome = "successful" if transcript.success else "unsuccessful"
    parts = [("prompt", transcript.prompt)]
    for turn in transcript.turns[:_TURNS_SHOWN]:
        parts += [("model", turn.reply), ("result", turn.observation)] if turn.observation else [("model", turn.reply)]
    if (more := len(transcript.turns) - _TURNS_SHOWN) > 0:
        parts.append(("", f"... and {more} more turns"))
    return sample_lines(f"{transcript.name}: {outcome}, return {transcript.score:.3g}", parts)


def sample_lines(title: str, parts: Sequence[tuple[str, str]]) -> str:
    """Labelled texts below a title. The first is a prompt, of which the end tells most."""
    lines = [f"sample, {title}"]
    for number, (label, text) in enumerate(parts):
        wrapped = list(_wrapped(text)) or [""]
        if len(wrapped) > _LINES_SHOWN:
            wrapped = [*wrapped[:_LINES_SHOWN], "..."] if number else ["...", *wrapped[-_LINES_SHOWN:]]
        lines += [f"  {'' if place else label:>6} | {line}" for place, line in enumerate(wrapped)]
    return "\n".join(lines)


def say_warnings() -> None:
    """From now on, this process's loggers of ours write their warnings as lines for the console."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setLevel(logging.WARNING)
    handler.setFormatter(_Warnings())
    for name in ("verl_ext", "ragen_tasks"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False


class _Warnings(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if record.exc_info:  # one episode's traceback is for the log; the trainer sums failures up
            return super().format(record)
        return _marked(WARNING + record.getMessage())


def _wrapped(text: str) -> Iterator[str]:
    for line in text.split("\n"):
        yield from textwrap.wrap(line, _WIDTH)


def _marked(text: str) -> str:
    """A model's text may hold control characters, which a terminal would obey."""
    visible = _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)
    return "\n".join(PREFIX + line for line in visible.split("\n"))
