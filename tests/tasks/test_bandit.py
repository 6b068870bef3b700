import statistics

import gymnasium
import pytest

from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import reference_rows


def pull(task, instance, arm, rollout=0):
    episode = task.start(instance, rollout)
    episode.step(f"<answer>{arm.upper()}</answer>")
    assert episode.done
    return episode.transcript.score, episode.transcript.success


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("name", "file"), [("ragen_bandit", "bandit_val"), ("ragen_bandit_heldout", "bandit_test_val")]
)
def test_orders_and_payouts_are_the_references(name, file, reverse):
    task = load_spec(name + "_reversed" * reverse).open()
    for instance, row in zip(task.instances("validation"), reference_rows(f"ragen/{file}.jsonl"), strict=True):
        order = -1 if reverse else 1
        low, high = [row["low_arm"], row["high_arm"]][::order]
        assert instance["seed"] == row["seed"]
        assert f"Actions: {', '.join(row['arms'][::order])}." in task.start(instance, 0).transcript.prompt
        assert (pull(task, instance, low), pull(task, instance, high)) == ((0.1, False), (row["high_reward"], True))


def test_other_rollouts_draw_their_own_payout():
    task = load_spec("ragen_bandit").open()
    [instance, *_] = task.instances("validation")
    assert statistics.mean(pull(task, instance, "Dragon", n)[0] for n in range(1000)) == pytest.approx(0.25, abs=0.04)


def test_the_prompt_favours_neither_arm():
    task = load_spec("ragen_bandit").open()
    first, second = sorted({task.start(instance, 0).transcript.prompt for instance in task.instances("validation")})
    assert first.replace("Dragon", "?").replace("Phoenix", "Dragon").replace("?", "Phoenix") == second


def test_training_never_shows_the_held_out_names():
    instances = load_spec("ragen_bandit_heldout").open().instances("train")
    assert {arm for instance in instances for arm in instance["arms"]} == {"Phoenix", "Dragon"}


@pytest.mark.parametrize("names", [("Owl", "owl"), ("A || B", "C"), ("", "C")])
def test_names_that_cannot_be_told_apart_or_said_are_refused(names):
    with pytest.raises(InputError, match="Bandit: "):
        gymnasium.make("ragen/Bandit-v0", low_arm=names[0], high_arm=names[1])
