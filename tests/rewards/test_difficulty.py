import argparse

import pytest

from ragen_tasks.errors import InputError
from support import read_rows, write_rows
from support.rated import FILM, QUESTION, RIGHT, WRONG, play
from verl_ext.difficulty import Verdict, add_command, verdict

DEEP, SHALLOW, MISS = (FILM, FILM, RIGHT), (FILM, RIGHT), (WRONG,)


def attempts(*scripts, instance=QUESTION):
    return [play(*script, instance=instance)[0].transcript for script in scripts]


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        ([DEEP] + [MISS] * 9, Verdict.KEPT),
        ([DEEP] * 4 + [MISS] * 6, Verdict.KEPT),
        ([DEEP] * 5 + [MISS] * 5, Verdict.OFTEN_SOLVED),
        ([MISS] * 10, Verdict.NEVER_SOLVED),
        ([DEEP, SHALLOW] + [MISS] * 8, Verdict.SHALLOW),
        ([DEEP, MISS], Verdict.UNTRIED),
    ],
)
def test_the_papers_three_conditions(scripts, expected):
    assert verdict(attempts(*scripts)) is expected


def test_a_failed_episode_is_no_attempt():
    failed, _ = play(FILM)
    failed.fail("the retriever is down")
    assert verdict([*attempts(DEEP, DEEP, MISS), failed.transcript, failed.transcript]) is Verdict.OFTEN_SOLVED


def command(*arguments):
    parser = argparse.ArgumentParser()
    add_command(parser.add_subparsers())
    args = parser.parse_args(["filter", *map(str, arguments)])
    args.run(args)


def samples(path, *transcripts):
    return write_rows(path, [{"resps": [[transcript.model_dump_json()] for transcript in transcripts]}])


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    row = {key: QUESTION[key] for key in ("id", "question", "answers")}
    questions, out = write_rows(tmp_path / "q.jsonl", [row]), tmp_path / "out.jsonl"
    good = samples(tmp_path / "good.jsonl", *attempts(DEEP, MISS, MISS))
    for arguments, message in [
        ((write_rows(tmp_path / "other.jsonl", [{**row, "question": "Why?"}]), good, "-o", out), "another question"),
        ((questions, questions, "-o", out), r"q\.jsonl, line 1 holds no episodes"),
        ((questions, samples(tmp_path / "one.jsonl", *attempts(DEEP)), "-o", out), '1 with fewer.*"rollouts": 10'),
        ((questions, good, "-o", questions), "Give --output a new file"),
    ]:
        with pytest.raises(InputError, match=message):
            command(*arguments)
    assert not out.exists() and read_rows(questions) == [row]
