"""Each version of a task goes on showing the same bytes and giving the same rewards."""

import json
from pathlib import Path

import pytest

from ragen_tasks.spec import load_spec, shipped_tasks
from support.pinned import record, spec_of

FIRST, SECOND = (json.loads((Path(__file__).parent / f"shown_in_0.{n}.0.json").read_text()) for n in (1, 2))


@pytest.mark.parametrize("case", FIRST)
def test_a_task_shows_and_rewards_what_it_did_in_the_first_release(case):
    assert record(spec_of(case).open_version(FIRST[case]["version"])) == FIRST[case]


@pytest.mark.parametrize("name", SECOND)
def test_a_task_shows_and_rewards_what_it_did_in_the_second_release(name):
    assert record(spec_of(name).open(), uses_every_tool=True) == SECOND[name]


def test_every_task_is_pinned_at_its_version():
    pinned = {name: pin["version"] for name, pin in SECOND.items()}
    assert {name: load_spec(name).version for name in shipped_tasks()} == pinned
