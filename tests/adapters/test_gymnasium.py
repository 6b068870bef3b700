"""A Gymnasium task's `wrappers`, observation function and instance files."""

import json
import re

import pytest
import yaml

from ragen_tasks import load_task
from ragen_tasks.episode import StopReason
from ragen_tasks.errors import InputError
from support import write_rows
from support.evaluation import Recorder, evaluate

CODE = '''
import gymnasium

class Spell(gymnasium.Env):
    """It spoils the options that it is given."""

    def reset(self, *, seed=None, options=None):
        self.letters = options["theLetters"]
        return f"Spell {''.join(self.letters)}.", {}

    def step(self, action):
        right = action == self.letters.pop(0)
        return "Go on.", float(right), not (right and self.letters), False, {"success": right and not self.letters}

class Later(Spell):
    def reset(self, *, seed=None, options=None):
        self.options = options
        return "Guess.", {}

class Scale(gymnasium.RewardWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return reward * self.by

def place(cell):
    return f"Cell {cell}."

def view(cell, env, info):
    return f"Row {cell // env.ncol}, with probability {info['prob']:g}."

def needy(cell, board):
    return ""

def number(cell):
    return cell
'''
LAKE = {
    "env_id": "FrozenLake-v1",
    "env": {"is_slippery": False, "desc": ["SF", "FG"]},
    "actions": {"Down": 1, "Right": 2},
    "success": "reward > 0",
    "observation": "mine.py:place",
}
SPELL = {"env_id": "mine.py:Spell", "validation_instances": "words.jsonl"}
WORDS = [{"id": "first", "seed": 3, "theLetters": ["a", "b"]}, {"theLetters": ["a", "c"]}]


@pytest.fixture
def open_task(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    write_rows(tmp_path / "words.jsonl", WORDS)

    def open_task(base, **keys):
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"task": "mine", "instructions": "Play.", **base, **keys}))
        return load_task(tmp_path / "mine.yaml")

    return open_task


def play(task, *moves):
    episode = task.start(task.instances("validation")[0])
    for move in moves:
        episode.step(f"<answer>{move}</answer>")
    episode.close()
    return episode.transcript


def test_wrappers_apply_in_order_with_their_arguments(open_task):
    scale, clip = {"mine.py:Scale": {"by": 10}}, {"ClipReward": {"min_reward": 0, "max_reward": 3}}
    assert play(open_task(LAKE, wrappers=[scale, clip]), "Down", "Right").score == 3
    assert play(open_task(LAKE, wrappers=[clip, "OrderEnforcing", scale]), "Down", "Right").score == 10
    limited = open_task(LAKE, wrappers=[{"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 1}}])
    assert play(limited, "Down").stop_reason is StopReason.ACTION_LIMIT


@pytest.mark.parametrize(("function", "shown"), [("place", "Cell 2."), ("view", "Row 1, with probability 1.")])
def test_a_function_puts_the_observation_into_words(open_task, function, shown):
    assert f"\n{shown}\n" in play(open_task(LAKE, observation=f"mine.py:{function}"), "Down").turns[0].observation


def test_editing_the_code_does_not_change_an_open_task(open_task, tmp_path):
    tasks = open_task(LAKE, wrappers=[{"mine.py:Scale": {"by": 10}}]), open_task(SPELL)
    (tmp_path / "mine.py").write_text("def half_written(")
    assert play(tasks[0], "Down", "Right").score == 10 and play(tasks[1], "a", "b").success


def test_lm_eval_plays_each_line_of_a_file(open_task, tmp_path):
    open_task(SPELL, rollouts=2)
    model = Recorder(lambda prompt: "<answer>b</answer>" if "Go on" in prompt else "<answer>a</answer>")
    _, transcripts = evaluate(model, "mine", include_path=tmp_path, limit=None)
    assert [(own.instance, own.score) for own in transcripts] == [("first", 2)] * 2 + [("words-2", 1)] * 2


def test_results_record_the_files_content(open_task, tmp_path):
    before = open_task(SPELL).resources()
    write_rows(tmp_path / "words.jsonl", [WORDS[0], {"theLetters": ["a", "d"]}])
    assert open_task(SPELL).resources() != before


def test_a_file_as_people_save_it_gives_the_same_instances(open_task, tmp_path):
    clean = open_task(SPELL).instances("validation")
    assert clean[0] == {"id": "first", "seed": 3, "options": {"theLetters": ["a", "b"]}}
    rows = [{"ID": "first", "Seed ": 3.0, "theLetters": ["a", "b"]}, {"id": None, "seed": None, **WORDS[1]}]
    (tmp_path / "words.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))).encode())
    assert open_task(SPELL).instances("validation") == clean


def test_training_instances_are_kept_apart(open_task, tmp_path):
    with pytest.raises(InputError, match="Set `train_instances`"):
        open_task(SPELL).instances("train")
    write_rows(tmp_path / "train.jsonl", [{"theLetters": ["z"]}])
    assert [own["id"] for own in open_task(SPELL, train_instances="train.jsonl").instances("train")] == ["train-1"]
    write_rows(tmp_path / "train.jsonl", [{"theLetters": ["z"]}, WORDS[1]])
    with pytest.raises(InputError, match="train-2 is also a validation instance"):
        open_task(SPELL, train_instances="train.jsonl").instances("train")


def test_options_may_be_kept_for_later_and_seeds_need_none(open_task, tmp_path):
    assert len(open_task(SPELL, env_id="mine.py:Later").instances("validation")) == 2
    write_rows(tmp_path / "seeds.jsonl", [{"seed": 5}])
    assert play(open_task(LAKE, validation_instances="seeds.jsonl"), "Down", "Right").success


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no instances"),
        ([WORDS[0], {**WORDS[0], "seed": 4}], "line 2 repeats the id 'first'"),
        ([WORDS[1], WORDS[1]], "line 1. Give it another `seed`"),
        ([{"seed": "seven"}], "line 1: seed must be a whole number"),
    ],
)
def test_a_wrong_line_is_named(open_task, tmp_path, rows, message):
    write_rows(tmp_path / "words.jsonl", rows)
    with pytest.raises(InputError, match=re.escape(message)):
        open_task(SPELL)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"wrappers": "TimeLimit"}, "give a list"),
        ({"wrappers": [{"TimeLimit": None, "max_episode_steps": 3}]}, "give a list"),
        ({"wrappers": ["TimeLimt"]}, "Did you mean 'TimeLimit'?"),
        ({"wrappers": ["TimeLimit"]}, "missing a required argument: 'max_episode_steps'"),
        ({"wrappers": ["mine.py:place"]}, "It must be a gymnasium.Env"),
        ({"wrappers": ["ClipAction"]}, "cannot wrap this environment"),
        ({"observation": "mine.py:plaec"}, "Did you mean 'place'?"),
        ({"observation": "mine.py:needy"}, "may take info and env by those names"),
        ({"observation": "mine.py:number"}, "It must return text"),
        ({"validation_instances": "words.jsonl"}, "ignores the `options` of its reset, so the keys theLetters"),
        ({"validation_instances": "words.jsonl", "validation_seeds": [1]}, "remove validation_seeds"),
        ({"train_instances": "words.jsonl"}, "needs validation_instances"),
    ],
)
def test_a_wrong_setting_is_named(open_task, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        play(open_task(LAKE, **keys))
