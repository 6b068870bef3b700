"""`verl-ext filter`: AgenticRAG-R1's difficulty filter, over the attempts that an `lm_eval` run has logged."""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Any

from ragen_tasks.commands import add_encoding_flag
from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.data.text import read_jsonl
from ragen_tasks.episode import Instance, StopReason, Transcript
from ragen_tasks.errors import InputError

MIN_ATTEMPTS = 3  # of fewer, one success is already half

_HOW_TO_ATTEMPT = (
    """Run lm_eval with --log_samples and --metadata '{"ragen": {"rollouts": 10, "temperature": 0.7, """
    """"env": {"questions": "QUESTIONS"}}}', and give this command its samples_*.jsonl."""
)


class Verdict(str, Enum):
    KEPT = "kept"
    NEVER_SOLVED = "never solved"
    OFTEN_SOLVED = "solved half the time or more"
    SHALLOW = "solved with at most one search"
    UNTRIED = f"with fewer than {MIN_ATTEMPTS} attempts"


def verdict(attempts: Sequence[Transcript]) -> Verdict:
    """Whether a question is hard, but not too hard, and needs several searches. Failed episodes are no attempts."""
    attempts = [attempt for attempt in attempts if attempt.stop_reason is not StopReason.FAILED]
    solved = [attempt for attempt in attempts if attempt.success]
    if len(attempts) < MIN_ATTEMPTS:
        return Verdict.UNTRIED
    if not solved:
        return Verdict.NEVER_SOLVED
    if 2 * len(solved) >= len(attempts):
        return Verdict.OFTEN_SOLVED
    if any(sum(turn.actions.count("search") for turn in attempt.turns) <= 1 for attempt in solved):
        return Verdict.SHALLOW
    return Verdict.KEPT


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "filter",
        help="keep the questions that are worth training on",
        description="Keep the questions that a model solves sometimes, but less than half the time, and never with "
        f"fewer than two searches. {_HOW_TO_ATTEMPT}",
    )
    parser.add_argument("questions", type=Path, help="a question file")
    parser.add_argument("samples", type=Path, nargs="+", help="lm_eval's attempts at them; several files add up")
    parser.add_argument("-o", "--out", type=Path, required=True, help="a new JSONL file for the kept questions")
    parser.add_argument("--question-column", help="as env.question_column")
    parser.add_argument("--answer-column", action="append", help="as env.answer_column; may be repeated")
    parser.add_argument("--answer-separator", help="as env.answer_separator")
    add_encoding_flag(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from ragen_tasks.data.questions.columns import ColumnSettings
    from ragen_tasks.data.questions.reading import read_questions

    columns = ColumnSettings.parse({key: getattr(args, key) for key in ColumnSettings.model_fields}, "filter")
    questions, attempts = read_questions(args.questions, columns), _read_attempts(args.samples)
    verdicts = [verdict(_attempts_at(question, attempts, args.questions)) for question in questions]
    counts = Counter(verdicts)
    report = f"Of {len(questions)} questions: " + ", ".join(f"{counts[kind]} {kind.value}" for kind in Verdict) + "."
    if not counts[Verdict.KEPT]:
        fix = _HOW_TO_ATTEMPT if counts[Verdict.UNTRIED] else "Try more questions, more rollouts or another model."
        raise InputError(f"{report} Nothing was written. {fix}")
    try:
        with args.out.open("x", encoding="utf-8") as file:
            for question, kind in zip(questions, verdicts, strict=True):
                if kind is Verdict.KEPT:
                    file.write(json.dumps({"format_version": 1, **question}) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {args.out}: {error.strerror}. Give --out a new file.") from None
    print(f"{report} Wrote {args.out}.")


def _read_attempts(paths: Sequence[Path]) -> dict[str, list[Transcript]]:
    attempts = defaultdict(list)
    for path in paths:
        for place, sample in read_jsonl(path):
            try:
                transcripts = [Transcript.model_validate_json(text) for text in sample["filtered_resps"]]
            except (KeyError, TypeError, ValueError):
                raise InputError(f"{place} holds no episodes. {_HOW_TO_ATTEMPT}") from None
            for transcript in transcripts:
                attempts[transcript.instance].append(transcript)
    return attempts


def _unescaped(text: str) -> str:
    """What a prompt escapes depends on the task's format and version."""
    return valid_unicode(text).replace("&lt;", "<").replace("&#91;", "[")


def _attempts_at(question: Instance, attempts: dict[str, list[Transcript]], path: Path) -> list[Transcript]:
    own = attempts.get(question["id"], [])
    if any(_unescaped(question["question"]) not in _unescaped(attempt.prompt) for attempt in own):
        raise InputError(
            f"The samples ask another question under the id {question['id']!r} than {path} does. "
            "Give this command the file that lm_eval was run on."
        )
    return own
