import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lm_eval._cli.utils import key_val_to_dict, try_parse_json

from ragen_tasks.leaderboard.entry import Model, Sampling, TaskResult, rerun_command
from ragen_tasks.results.privacy import public_arguments

NEAR = Path("results.json")


@pytest.mark.parametrize(
    "arguments",
    [
        {"pretrained": "Qwen/Qwen2.5-0.5B-Instruct", "dtype": "float32", "max_length": 4096, "revision": "main"},
        {"model": "accounts/fireworks/models/llama-v3", "tokenizer": "gpt2", "think_end_token": "</think>"},
        {"model": "qwen2.5:7b", "add_bos_token": True, "chat_template_args": {"enable_thinking": False}},
    ],
)
def test_harmless_arguments_stay(arguments):
    assert public_arguments(arguments, NEAR) == arguments


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("pretrained", path) for path in ("/home/ann/m", "./m", "~/m", r"C:\ann\m", "runs/ann/step_9", "../m")],
        *[("model", "/srv/ann"), ("model", "http://10.0.0.5/m"), ("base_url", "http://10.0.0.5:8000/v1")],
        *[("cache_dir", "ann"), ("host", "gpu7"), ("dtype", "/home/ann"), ("never_heard_of", "hf_abcdef")],
    ],
)
def test_paths_addresses_and_unknown_text_become_placeholders(key, value):
    assert public_arguments({key: value}, NEAR) == {key: f"YOUR_{key.upper()}"}


def test_secrets_go_even_as_numbers_or_nested():
    secrets = {"api_key": 12345678, "token": "hf_x", "AUTH_TOKEN": "x", "header": {"X-Key": "x"}, "apiKey": 7}
    assert public_arguments({**secrets, "extra_body": secrets}, NEAR) == {"extra_body": {}}


def test_a_folder_that_looks_like_a_hub_name_is_found_from_the_results(tmp_path):
    arguments, results = {"pretrained": "ann/best"}, tmp_path / "out" / "results.json"
    (tmp_path / "ann" / "best").mkdir(parents=True)
    assert public_arguments(arguments, results) == arguments
    (tmp_path / "ann" / "best" / "config.json").touch()
    assert public_arguments(arguments, results) == {"pretrained": "YOUR_PRETRAINED"}


@given(
    st.dictionaries(
        st.sampled_from(["model", "revision", "seed"]),
        st.one_of(st.text(), st.text("aT1e.,=$(; "), st.sampled_from(["True", "None"]), st.integers(), st.booleans()),
        min_size=1,
    )
)
def test_a_shell_and_lm_eval_read_the_commands_arguments_back(arguments):
    model = Model(name="m", backend="hf", arguments=arguments)
    once = TaskResult(version=1, digest="", rollouts=1, temperature=0, max_tokens=1, scores={})
    words = shlex.split(rerun_command(model, Sampling(seeds=(0, 1, 2, None), gen_kwargs={}), {"ragen_bandit": once}))
    given = try_parse_json(words[words.index("--model_args") + 1])
    assert repr(given if isinstance(given, dict) else key_val_to_dict(given)) == repr(dict(sorted(arguments.items())))
