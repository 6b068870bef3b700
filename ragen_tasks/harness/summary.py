"""The few plain lines that end an evaluation."""

import atexit
import logging
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from lm_eval.api.model import LM

from ragen_tasks.episode import Bounds, StopReason, Transcript
from ragen_tasks.harness.arguments import is_command, samples_folder
from ragen_tasks.harness.backends.base import from_all_ranks
from ragen_tasks.harness.run import Run
from ragen_tasks.harness.watch import logger
from ragen_tasks.metrics import TokenTotals
from ragen_tasks.results.marks import record_notes
from ragen_tasks.results.outcomes import CODE_ERROR, FAILED, MALFORMED, MEANINGS, SOLVED, TOOL_ERRORS, outcome
from ragen_tasks.results.stats import success_interval
from ragen_tasks.settings.spec import counted

#: In a run of more, each task of the memory benchmark gets one line, unless something went wrong.
MANY_TASKS = 6


@dataclass
class _Tally:
    """Of one task on one rank."""

    scores: list[dict[str, float]] = field(default_factory=list)  # of each instance that has a score
    outcomes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str | None] = field(default_factory=dict)  # by outcome


def task_lines(run: Run, lm: LM, groups: Sequence[Sequence[Transcript]], is_brief: bool) -> list[str]:
    """A task's score beside its bounds, and why episodes were lost, from the rollouts of this rank's instances."""
    tallies = from_all_ranks(lm, _tally(run, groups))
    scores = [instance for tally in tallies for instance in tally.scores]
    outcomes = sum((tally.outcomes for tally in tallies), Counter[str]())
    if not (run.is_scored and scores):
        return [f"{run.spec.task}: {counted(outcomes.total(), 'episode')}, with no score."]

    failed = outcomes.pop(FAILED, 0)
    success = success_interval([instance["success_rate"] for instance in scores], outcomes.total())
    details = [_bounds(run, scores), *_losses(outcomes, [tally.examples for tally in tallies])]
    reason = ""
    if is_brief and run.spec.task.startswith("memory_"):
        details, reason = [], "".join(f" {line}" for line in details[1:2])
    if failed:
        details.append(f"Left out for an infrastructure error: {counted(failed, 'more episode')}.")
    if reused := run.record["cached_calls"]:
        details.append(f"{reused:,} of the {run.record['tokens']['calls']:,} replies were reused from --use_cache.")
    if notes := record_notes(run.record):
        details.append(f"Note: {'; '.join(notes)}.")
    return [
        f"{run.spec.task}: success {success.mean:.1%} (95% interval {success.low:.1%} to {success.high:.1%}), "
        f"in {counted(outcomes.total(), 'episode')} of {counted(len(scores), 'instance')}.{reason}",
        *(f"  {line}" for line in details if line),
    ]


def announce(lines: Sequence[str], tokens: TokenTotals) -> None:
    """Say this last. The command prints its table after our last call, so there it waits for the exit."""
    if folder := samples_folder():
        report = f"To see every episode: ragen-tasks report {shlex.quote(str(folder))} --open"
    else:
        report = "To keep the episodes for `ragen-tasks report`, add --log_samples --output_path results."
    text = "\n".join([*lines, f"The episodes took {tokens}."])
    if is_command():
        _fail_if_unsaved(text)
        atexit.register(_print_unless_crashed, f"{text}\n{report}")
    else:
        logger.info("%s", text)


def _fail_if_unsaved(scores: str) -> None:
    """lm-eval only logs that it could not write its results, and exits with 0."""

    def check(record: logging.LogRecord) -> bool:
        if record.getMessage().startswith("Could not save"):
            atexit.unregister(_print_unless_crashed)
            raise SystemExit(
                f"{scores}\n{record.getMessage()}: {sys.exc_info()[1]}. Make room in --output_path, or give another. "
                "With --use_cache, the next run repeats no call."
            )
        return True

    tracker = logging.getLogger("lm_eval.loggers.evaluation_tracker")
    tracker.setLevel(min(tracker.getEffectiveLevel(), logging.WARNING))
    tracker.addFilter(check)


def _print_unless_crashed(text: str) -> None:
    if not hasattr(sys, "last_value"):
        sys.stdout.flush()
        print(text, file=sys.stderr)


def _tally(run: Run, groups: Sequence[Sequence[Transcript]]) -> _Tally:
    tally = _Tally()
    for rollouts in groups:
        if scored := [rollout.success for rollout in rollouts if rollout.stop_reason is not StopReason.FAILED]:
            tally.scores.append({"success_rate": fmean(scored), **run.bounds.get(rollouts[0].instance, {})})
        for rollout in rollouts:
            word = outcome(rollout, type(run.spec))
            tally.outcomes[word] += 1
            tally.examples[word] = tally.examples.get(word) or _example(word, rollout)
    return tally


def _example(word: str, rollout: Transcript) -> str | None:
    if word == MALFORMED:
        return next(turn.reply for turn in rollout.turns if not turn.well_formed)
    if word == TOOL_ERRORS:
        return next(f"{call.name}: {call.data['result']}" for call in rollout.own_tool_calls() if call.error)
    return rollout.failure if word == CODE_ERROR else None


def _bounds(run: Run, scores: Sequence[dict[str, float]]) -> str:
    parts = []
    for name, player in zip(Bounds._fields, run.spec.bound_labels, strict=True):
        if all(f"success_{name}" in instance for instance in scores):
            parts.append(f"the {name} ({player}) is {fmean(instance[f'success_{name}'] for instance in scores):.1%}")
    return f"On these instances, {' and '.join(parts)}." if parts else ""


def _losses(outcomes: Counter[str], examples: Sequence[dict[str, str | None]]) -> list[str]:
    lost = Counter({word: count for word, count in outcomes.items() if word != SOLVED})
    if not lost:
        return []
    [(word, count)] = lost.most_common(1)
    lines = [
        f"Main reason for unsuccessful episodes: {word.lower()} ({count} of {lost.total()}).",
        MEANINGS.get(word, ""),
    ]
    if (text := next((own[word] for own in examples if own.get(word) is not None), None)) is not None:
        most = 100 if word == MALFORMED else 300
        lines.append(f"One of them: {text[:most]!r}{' ...' if len(text) > most else ''}")
    return lines
