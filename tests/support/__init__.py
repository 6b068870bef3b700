"""Helpers that several test modules share."""

import json
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent


def reference_path(name):
    """A file of the reference data, which lies beside the checkout and is no part of it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the reference data ../shared/data/{name} is absent")
    return path


def reference_rows(name):
    return read_rows(reference_path(name))


def recordings(name, count):
    """All `count` recordings of RAGEN's own code where the reference data is present, and else the few that ship."""
    path = ROOT.parent / "shared" / "data" / "ragen" / name
    if not path.exists():
        return read_rows(ROOT / "tests" / "tasks" / "recorded" / name)
    rows = read_rows(path)
    assert len(rows) == count
    return rows


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
