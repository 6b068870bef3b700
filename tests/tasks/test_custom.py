"""Users' own Gymnasium environments."""

import asyncio
import functools
import random
import re
import threading
import time

import gymnasium
import pytest
import yaml

from ragen_tasks.conformance import check_task
from ragen_tasks.episode import Policy, Reply, rollout
from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.spec import build_spec
from ragen_tasks.utils.threads import gather, run_blocking
from support.evaluation import Recorder, evaluate


class Coin(gymnasium.Env):
    """Call a toss. `fault` makes it misbehave."""

    action_space = gymnasium.spaces.Discrete(2)
    open_now = most_open = 0

    def __init__(self, fault=None):
        self.fault, self.is_open = fault, True
        Coin.open_now += 1
        Coin.most_open = max(Coin.most_open, Coin.open_now)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = random if "deal" in str(self.fault) else self.np_random
        return f"Coin {rng.random()}", {"metrics": {"note": "text"}}

    def step(self, action):
        if self.fault == "crash":
            raise ZeroDivisionError("the coin is lost")
        toss = (random if "toss" in str(self.fault) else self.np_random).random()
        won = int(toss < 0.5) == action
        return str(toss), float("nan") if self.fault == "nan" else won - 0.5, True, False, {"won": won, "valid": []}

    def close(self):
        Coin.open_now -= self.is_open
        self.is_open = False


@pytest.fixture(autouse=True)
def coin_is_registered_and_always_closed(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Coin-v0", gymnasium.envs.registration.EnvSpec("Coin-v0", Coin))
    Coin.open_now = Coin.most_open = 0
    yield
    assert Coin.open_now == 0


COIN = {
    "task": "coin",
    "env_id": "Coin-v0",
    "instructions": "Call.",
    "actions": {"Heads": 1, "Tails": 0},
    "success": "info.won",
}


def spec(**changes):
    return build_spec({**COIN, **changes}, None)


def play(spec, *replies, rollout=0):
    task = spec.open()
    episode = task.start(task.instances("validation")[0], rollout)
    try:
        for reply in replies:
            episode.step(f"<answer>{reply}</answer>")
    finally:
        episode.close()
    return episode.transcript


def test_rollouts_start_alike_and_then_differ():
    transcripts = [play(spec(), "heads", rollout=rollout) for rollout in range(8)]
    assert len({transcript.prompt for transcript in transcripts}) == 1
    assert len({transcript.turns[0].observation for transcript in transcripts}) == 8
    assert transcripts[0].turns[0].actions == ["Heads"]


@pytest.mark.parametrize(
    ("rule", "verdicts"),
    [
        ("info.won", [1, 0]),
        ("terminated", [1, 1]),
        ("reward >= 0.5", [1, 0]),
        ("reward>0.5", [0, 0]),
        ("reward > -1", [1, 1]),
    ],
)
def test_success_rules(rule, verdicts):
    assert [play(spec(success=rule), call).success for call in ("Heads", "Tails")] == verdicts


@pytest.mark.parametrize(
    "env_id", ["CliffWalking-v1", "gymnasium.envs.toy_text:CliffWalkingEnv", "gymnasium:CliffWalking-v1"]
)
def test_a_third_partys_environment_that_draws_itself(env_id):
    actions = {"Up": 0, "Right": 1, "Down": 2}
    cliff = spec(env_id=env_id, actions=actions, observation="render", success="terminated", max_actions_per_turn=13)
    transcript = play(cliff, "Up" + " || Right" * 11 + " || Down")
    assert "\nx  C  C" in transcript.prompt
    assert (transcript.success, transcript.score) == (True, -13)


@pytest.mark.parametrize("fault", [None, "crash"])
def test_slow_environments_are_capped_and_closed(tmp_path, fault):
    keys = {**COIN, "max_open_envs": 3, "env": {"fault": fault}}
    (tmp_path / "coin.yaml").write_text(
        "\n".join(f"{key}: {value}".replace("None", "null") for key, value in keys.items())
    )
    model = Recorder("<answer>Heads</answer>")
    if fault:
        with pytest.raises(InputError, match="ZeroDivisionError: the coin is lost"):
            evaluate(model, "coin", include_path=tmp_path)
    else:
        assert len(evaluate(model, "coin", include_path=tmp_path)[1]) == sum(map(len, model.batches)) == 32
    assert Coin.most_open == 3


def test_an_environment_that_draws_from_the_global_generator_is_repeatable(tmp_path):
    (tmp_path / "coin.yaml").write_text(yaml.safe_dump({**COIN, "env": {"fault": "deal"}, "rollouts": 2}))
    first, second = (evaluate(Recorder("<answer>Heads</answer>"), "coin", include_path=tmp_path)[1] for _ in range(2))
    assert first == second and first[0].prompt == first[1].prompt != first[2].prompt


def test_an_episode_with_the_global_generator_leaves_it_as_it_was_and_rollouts_differ():
    before, dealing = random.getstate(), spec(env={"fault": "deal and toss"})
    first, again, other = (play(dealing, "Heads", rollout=number) for number in (0, 0, 1))
    assert random.getstate() == before and first == again
    assert first.prompt == other.prompt and first.turns != other.turns


def test_random_play_that_hangs_costs_only_the_floor(monkeypatch, caplog):
    task = spec(step_timeout=0.2).open()
    monkeypatch.setattr(Coin, "step", lambda *_: [time.sleep(0.01) for _ in range(3000)])
    assert task.bounds(task.instances("validation")[:2]) == [(None, None)] * 2
    assert "random play on instance '0' gave no answer in 0.2 s" in caplog.text
    deadline = time.monotonic() + 10
    while Coin.open_now and time.monotonic() < deadline:  # the interrupted play closes its game
        time.sleep(0.01)


def test_baselines_are_sampled():
    task = spec(max_turns=1).open()
    random, blind, best = (found.scores for found in task.baselines(task.instances("validation")[:32]))
    for scores in (random, blind):  # no plan beats a fair coin, however well it did in the search
        assert abs(scores["success_rate"] - 0.5) < 3 * scores["success_rate_stderr"] < 0.1
    assert best["success_rate"] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_id": "Coin-v1"}, "Did you mean 'Coin-v0'"),
        ({"env_id": "no_such_module:Env"}, "No module named 'no_such_module'"),
        ({"env_id": "/no/such/file.py:Env"}, "there is no file /no/such/file.py"),
        ({"env_id": "json:JSONDecoder"}, "must be a gymnasium.Env"),
        ({"env": {"falt": 1}}, "unknown key 'falt'. Did you mean 'fault'?"),
        ({"actions": None}, "Name its actions"),
        ({"actions": ["Heads", "Tails"]}, "map ['Heads', 'Tails'] to values"),
        ({"actions": {"Heads": 1, "heads": 0}}, "differ in more than letter case"),
        ({"actions": {True: 1, False: 0}}, "Put them in quotes"),
        ({"success": "won"}, "is no rule"),
        ({"success": "info.wonn"}, "Did you mean 'won'?"),
        ({"observation": "{1}"}, "does not fit"),
        ({"env_id": "Blackjack-v1"}, "shows a tuple, not text"),
        ({"validation_seeds": 5}, "give a list of seeds"),
        ({"validation_seeds": {"start": 0, "cuont": 5}}, "Did you mean 'count'?"),
        ({"validation_seeds": [1, 1]}, "listed twice"),
        ({"train_seeds": [7, 255]}, "seed 7 is in both"),
    ],
)
def test_a_fault_names_the_setting_and_the_fix(changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        play(spec(**changes), "Heads")


@pytest.mark.parametrize(
    ("fault", "finding"),
    [("toss", "same episode"), ("nan", "finite"), ("crash", "same episode")],
)
def test_the_conformance_suite_finds_each_fault(fault, finding):
    assert any(finding in check for check, found in check_task(spec(env={"fault": fault})) if found)
    assert not any(found for _, found in check_task(spec()))


@pytest.mark.parametrize("during", ["__init__", "step", "close"])
def test_a_run_that_is_given_up_has_closed_its_environment(monkeypatch, during):
    task, began, original = spec().open(), threading.Event(), getattr(Coin, during)
    episode = task.episode(task.instances("validation")[0])

    @functools.wraps(original)
    def slowly(*args, **keys):
        began.set()
        time.sleep(0.05)
        return original(*args, **keys)

    class Heads(Policy):
        async def reply(self, prompt, episode):
            return Reply("<answer>Heads</answer>")

    async def give_up():
        await asyncio.to_thread(began.wait)
        raise ServerError("the server is gone")

    monkeypatch.setattr(Coin, during, slowly)
    with pytest.raises(ServerError):
        run_blocking(gather([rollout(episode, Heads()), give_up()]))
    assert episode.environment.env is not None and Coin.open_now == 0


@pytest.mark.parametrize("fault", ["toss", "deal and toss"])
def test_the_floor_of_a_game_that_uses_the_global_generator_is_repeatable(fault):
    task, before = spec(env={"fault": fault}).open(), random.getstate()
    instances = task.instances("validation")[:8]
    first = task.bounds(instances)
    assert random.getstate() == before
    random.random()
    assert task.bounds(instances) == first


def test_the_plays_for_a_floor_meet_the_global_draws_of_the_rollouts():
    tossing = spec(env={"fault": "deal and toss"}, actions={"Heads": 1})
    task = tossing.open()
    [(floor, _)] = task.bounds(task.instances("validation")[:1])
    assert 0 < floor == sum(play(tossing, "Heads", rollout=number).success for number in range(32)) / 32 < 1
