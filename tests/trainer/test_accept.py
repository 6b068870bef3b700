"""What fails examples/accept.py. test_games.py runs all of it."""

import runpy

import pytest

from support import ROOT

SOUND = {
    "ext/failed_episodes": 0,
    "ext/grad_norm": 1.0,
    "ext/logprob_gap_mean_after_pop": 0.02,
    "actor/kl_loss": 1e-4,
    "ext/kernel_fallback": 0,
}


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        ({}, []),
        ({"ext/kernel_fallback": 1}, ["kernel:"]),
        ({"actor/kl_loss": 0.3}, ["reference:"]),
        ({"actor/kl_loss": None}, ["reference:"]),
    ],
)
def test_a_kernel_that_fell_back_or_a_wrong_or_unused_reference_is_not_accepted(tmp_path, capsys, change, failed):
    script = runpy.run_path(ROOT / "examples/accept.py")
    trial = script["Trial"](tmp_path, [])
    script["check_steps"](trial, [SOUND | change, SOUND], "bfloat16")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("FAIL")] == failed
    assert trial.failures == len(failed)
