"""What an evaluation says before its first call and after its last."""

import logging

import pytest

from support.chat_server import Raw
from support.evaluation import Recorder, evaluate, over_http
from support.policies import sokoban_solver


@pytest.fixture(autouse=True)
def all_messages(caplog):
    caplog.set_level(logging.INFO, "lm_eval.ragen")


def test_a_score_of_0_is_explained_beside_its_bounds(caplog):
    scores, _ = evaluate(Recorder("I would go up."), ragen={"rollouts": 3})
    assert caplog.messages[-1].splitlines()[:5] == [
        "ragen_sokoban: success 0.0% (95% interval 0.0% to 65.8%), in 6 episodes of 2 instances.",
        f"  On these instances, the floor (random play) is {scores['success_floor']:.1%} and the ceiling (optimal "
        "play) is 100.0%.",
        "  Main reason for unsuccessful episodes: malformed replies (6 of 6).",
        "  Most replies held no action in the format that the prompt asks for.",
        "  One of them: 'I would go up.'",
    ]
    assert "For a shorter run" not in caplog.text


def test_the_score_is_lm_evals_and_errors_and_marks_are_told(caplog):
    replies = iter([Raw(400, "Flagged."), *["<answer>Jump</answer>"] * 5])
    scores, _, _ = over_http(
        lambda body: next(replies, None) or sokoban_solver(body), ragen={"rollouts": 1, "max_failed_share": 0.6}
    )
    [summary] = [message for message in caplog.messages if "95% interval" in message]
    assert f"success {scores['success_rate']:.1%}" in summary and "in 1 episode of 1 instance" in summary
    assert "invalid actions (1 of 1)" in summary and "infrastructure error: 1 more episode." in summary
    over_http(sokoban_solver, ragen={"rollouts": 2})
    assert "Note: identical rollouts on 2 of 2" in caplog.messages[-1] and "reason" not in caplog.messages[-1]


def test_a_long_run_says_how_to_shorten_and_resume_it(caplog):
    over_http(sokoban_solver, ragen={"rollouts": 2, "max_turns": 250})
    [advice] = [message for message in caplog.messages if "up to 1,000 calls" in message]
    assert all(option in advice for option in ("--limit", '"rollouts": 1', "--use_cache"))
