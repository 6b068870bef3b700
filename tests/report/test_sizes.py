"""Outputs that are long, or that break off."""

import json
import shutil
import tracemalloc

import pytest

from ragen_tasks.leaderboard.protocol import eligible_spec
from ragen_tasks.report.runs import read_runs
from ragen_tasks.spec import shipped_tasks
from support import read_rows, write_rows
from support.saved_runs import command

TASK = "ragen_bandit"


@pytest.fixture
def samples(careless_run, tmp_path):
    [path] = shutil.copytree(careless_run, tmp_path / "run").rglob(f"samples_{TASK}_*")
    return path


def submit(samples, out):
    return command("submit", samples, "--tasks", TASK, "--name", "Mine", "--out", out)


def lengthened(row, characters):
    """With more reasoning in each reply, which changes no score."""
    texts = [text.replace("<think></s", f"<think>{'x' * characters}</s") for text in row["filtered_resps"]]
    return row | {"resps": [[text] for text in texts], "filtered_resps": texts}


def test_memory_does_not_grow_with_the_replies(samples, tmp_path, monkeypatch):
    def peaks(entry):
        found = []
        for run in (
            lambda: submit(samples, entry),
            lambda: command("verify", entry),
            lambda: command("report", samples, "--out", tmp_path / "report.html"),
        ):
            tracemalloc.start()
            assert run() == 0
            found.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        return found

    monkeypatch.setattr("ragen_tasks.report.viewer.BLOCK_BYTES", 1 << 16)
    list(map(eligible_spec, shipped_tasks()))  # their imports must not count
    write_rows(samples, [lengthened(row, 8000) for row in read_rows(samples)])
    assert max(peaks(tmp_path / "entry")) < 512 * 8000 * 0.6  # well under one copy of the replies


def test_a_line_of_over_16_million_characters(samples):
    rows = read_rows(samples)
    rows[0]["resps"] = "x" * 17_000_000
    assert len(read_runs([write_rows(samples, rows)], with_transcripts=False)[0].tasks[TASK].episodes) == 512


@pytest.mark.parametrize("rest", [0, 50, -2])
def test_a_samples_file_that_breaks_off_is_said_to_be_incomplete(samples, tmp_path, capsys, caplog, rest):
    lines = samples.read_bytes().splitlines(keepends=True)
    samples.write_bytes(b"".join(lines[:10]) + lines[10][:rest])
    note = "incomplete: 10 of the run's 256 instances"
    assert command("report", samples, "--out", tmp_path / "report.html") == command("table", samples) == 0
    assert all(note in text for text in (caplog.text, capsys.readouterr().out, (tmp_path / "report.html").read_text()))
    assert submit(samples, tmp_path / "entry") == 2
    assert note in capsys.readouterr().err and not (tmp_path / "entry").exists()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda lines: [], "incomplete: 0 of"),
        (lambda lines: [lines[0][:50], lines[1]], "line 1 is not a sample"),
        (lambda lines: [lines[0], lines[0]], "line 2 repeats instance"),
        (lambda lines: [json.dumps(json.loads(lines[0]) | {"filtered_resps": []})], "does not hold the episodes"),
    ],
)
def test_other_damage_is_refused(samples, capsys, change, reason):
    samples.write_text("\n".join(change(samples.read_text().splitlines())))
    assert command("table", samples) == 2
    assert reason in capsys.readouterr().err
