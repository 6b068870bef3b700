"""Each version of a task goes on showing the same bytes and giving the same rewards."""

import json
from pathlib import Path

import pytest

from ragen_tasks.migrations.question_tasks import Version1Task
from ragen_tasks.spec import load_spec, shipped_tasks
from support.pinned import record, spec_of

FIRST, SECOND, THIRD = (json.loads((Path(__file__).parent / f"shown_in_0.{n}.0.json").read_text()) for n in (1, 2, 3))


@pytest.mark.parametrize("case", FIRST)
def test_a_task_shows_and_rewards_what_it_did_in_the_first_release(case):
    assert record(spec_of(case).open_version(FIRST[case]["version"])) == FIRST[case]


@pytest.mark.parametrize("name", SECOND)
def test_a_task_shows_and_rewards_what_it_did_in_the_second_release(name):
    assert record(spec_of(name).open_version(SECOND[name]["version"]), uses_every_tool=True) == SECOND[name]


@pytest.mark.parametrize("name", THIRD)
def test_a_task_shows_and_rewards_what_it_did_in_the_third_release(name):
    assert record(spec_of(name).open_version(THIRD[name]["version"]), uses_every_tool=True) == THIRD[name]


def test_every_task_is_pinned_at_its_version():
    pinned = {name: pin["version"] for name, pin in (SECOND | THIRD).items()}
    assert {name: load_spec(name).version for name in shipped_tasks()} == pinned


def test_only_the_tasks_of_the_first_release_get_its_rules_at_version_1():
    earlier = {name for name in SECOND if isinstance(spec_of(name).open_version(1), Version1Task)}
    assert earlier == {name for name in FIRST if name.startswith("agentic_rag") and " " not in name}
