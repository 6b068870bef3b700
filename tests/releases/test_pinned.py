"""Each version of a task goes on showing the same bytes and giving the same rewards."""

import json
from pathlib import Path

import pytest

from support.pinned import record, spec_of

PINNED = json.loads((Path(__file__).parent / "shown_in_0.1.0.json").read_text())


@pytest.mark.parametrize("case", PINNED)
def test_a_task_shows_and_rewards_what_it_did_in_the_first_release(case):
    assert record(spec_of(case).open_version(PINNED[case]["version"])) == PINNED[case]
