import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from ragen_tasks.envs.games.webshop.sources import MINI
from ragen_tasks.leaderboard import protocol
from ragen_tasks.leaderboard.entry import read_entry, read_episodes
from ragen_tasks.spec import load_spec
from support import BIN, read_rows
from support.chat_server import Raw, serve
from support.evaluation import random_player
from support.policies import bisection
from support.saved_runs import API_KEY, careless_player, command, save_run


def submit(run, out, *options):
    return command("submit", run, "--name", "Mine", "--out", out, *options)


def all_text(entry):
    episodes = [
        episode.model_dump_json() for task in read_entry(entry).tasks for _, episode in read_episodes(entry, task)
    ]
    return "\n".join([(entry / "entry.json").read_text(), *episodes])


def edit_results(run, change):
    [path] = run.rglob("results_*.json")
    results = json.loads(path.read_text())
    change(results)
    path.write_text(json.dumps(results))


def test_an_entry_has_lm_evals_scores_and_nothing_private(careless_run, careless_entry):
    [results] = careless_run.rglob("results_*.json")
    entry, reported = read_entry(careless_entry), json.loads(results.read_text())["results"]
    for task, result in entry.tasks.items():
        scores = {name.removesuffix(",none"): score for name, score in reported[task].items() if "," in name}
        assert result.scores == pytest.approx(scores)
    assert {task: result.rollouts for task, result in entry.tasks.items()} == {
        "ragen_sokoban_paper": 1,
        "ragen_bandit": 2,
    }
    assert entry.model.arguments == {"base_url": "YOUR_BASE_URL", "model": "tester"}
    for private in (API_KEY, "127.0.0.1"):
        assert private in results.read_text()
        assert private not in all_text(careless_entry)


def test_the_entrys_own_command_leads_to_the_same_episodes_and_on_to_the_page(careless_entry, tmp_path):
    with serve(careless_player) as server:
        lm_eval, *words = shlex.split(read_entry(careless_entry).command.replace("YOUR_BASE_URL", server.url))
        subprocess.run([BIN / lm_eval, *words], cwd=tmp_path, check=True)
    assert submit(tmp_path / "results", tmp_path / "board" / "again", "--trained-on", "ragen_bandit") == 0
    for path in careless_entry.glob("*.jsonl*"):
        assert (tmp_path / "board" / "again" / path.name).read_bytes() == path.read_bytes()
    assert command("verify", tmp_path / "board") == 0
    assert command("leaderboard", tmp_path / "board", "--out", tmp_path / "site") == 0
    rows = [
        line.split(" | ") for line in (tmp_path / "site" / "leaderboard.md").read_text().splitlines() if "Mine" in line
    ]
    assert [(row[4], row[5]) for row in rows] == [("2 of 16", "yes"), ("1 of 16", "no")]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"limit": 3}, "--limit or --samples, on 3 instances"),
        (
            {"limit": 1, "ragen": {"max_tokens": 99}},
            "no built-in task has. Against ragen_bandit: max_tokens is 99, not",
        ),
        ({"limit": 1, "ragen": {"env": {"low_arm": "Cat"}}}, "env.low_arm is 'Cat', not 'Phoenix'"),
        ({"limit": 1, "gen_kwargs": "temperature=0"}, "temperature is 0.0, not 0.5"),
        ({"gen_kwargs": "top_p=0.9"}, "top_p in --gen_kwargs"),
        ({"system_instruction": "Pull Dragon."}, "--system_instruction"),
    ],
)
def test_a_run_off_the_protocol_is_refused_with_the_reason(tmp_path, capsys, options, reason):
    run = save_run(tmp_path / "run", random_player, "ragen_bandit", **options)
    assert submit(run, tmp_path / "entry") == 2
    assert reason in capsys.readouterr().err
    assert not (tmp_path / "entry").exists()


def test_another_built_in_tasks_limits_are_entered_under_its_name(tmp_path):
    limits = {
        key: getattr(load_spec("ragen_bandit_paper"), key) for key in ("max_tokens", "max_context_tokens", "strict")
    }
    options = {"gen_kwargs": "top_p=1,reasoning_effort=low", "model_args": f"model={tmp_path}"}
    assert submit(save_run(tmp_path / "run", random_player, "ragen_bandit", limits, **options), tmp_path / "entry") == 0
    entry = read_entry(tmp_path / "entry")
    assert (list(entry.tasks), entry.model.name) == (["ragen_bandit_paper"], "Mine")
    assert "--gen_kwargs reasoning_effort=low" in entry.command
    assert str(tmp_path) not in all_text(tmp_path / "entry")


def test_a_servers_failures_count_as_losses_and_its_echoes_are_masked(tmp_path, capsys):
    def policy(body):
        if body["seed"] % 50 == 0:
            return Raw(400, {"error": "no route to 10.1.2.3"})
        return f"<think>Your key is {API_KEY}.</think><answer>Dragon</answer>"

    run = save_run(tmp_path / "run", policy, "ragen_bandit")
    assert submit(run, tmp_path / "entry") == command("verify", tmp_path / "entry") == 0
    scores, text = read_entry(tmp_path / "entry").tasks["ragen_bandit"].scores, all_text(tmp_path / "entry")
    assert 0 < scores["failure_rate"] == 1 - scores["success_rate"]
    assert "counts them as losses" in capsys.readouterr().out
    assert "Your key is ***." in text
    assert API_KEY not in text
    assert "10.1.2.3" not in text


def test_a_webshop_entry_holds_no_shop_text_and_needs_its_catalogue(tmp_path, capsys, monkeypatch):
    shop, entry = shutil.copytree(MINI, tmp_path / "shop"), tmp_path / "board" / "entry"
    products = (shop / "items_shuffle.json").read_text()
    (shop / "items_shuffle.json").write_text(products.replace('"name": "', '"name": "Zyzzyva '))
    settings = {"env": {"data_dir": str(shop)}}
    run = save_run(tmp_path / "run", lambda _: "<answer>search[black cotton]</answer>", "ragen_webshop_human", settings)
    assert submit(run, entry) == 0
    [samples] = run.rglob("samples_*")
    for text in ("Zyzzyva", json.loads(read_rows(samples)[0]["doc"]["instance"])["instruction"]):
        assert text in samples.read_text()
        assert text not in all_text(entry)
    assert str(shop) not in all_text(entry)

    assert command("verify", entry) == 1
    assert "Set RAGEN_WEBSHOP_DIR" in capsys.readouterr().err
    monkeypatch.setenv("RAGEN_WEBSHOP_DIR", str(shop))
    assert command("leaderboard", entry.parent, "--out", tmp_path / "site") == 0
    assert {path.name for path in (tmp_path / "site").iterdir()} == {"index.html", "leaderboard.md"}  # no episodes


def record(results):
    return results["configs"]["ragen_bandit"]["metadata"]["ragen"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda results: results["results"]["ragen_bandit"].update({"success_rate,none": 0.9}), "recorded as 0.9"),
        (lambda results: record(results)["settings"].update(version=0), "was run at version 0"),
        (lambda results: record(results)["settings"].update(kind="game"), "add --tasks ragen_sokoban_paper"),
        (lambda results: results.pop("config"), "is not a results file of lm-eval: it has no 'config'"),
    ],
)
def test_a_results_file_that_does_not_fit_is_refused(careless_run, tmp_path, capsys, change, reason):
    edit_results(shutil.copytree(careless_run, tmp_path / "run"), change)
    assert submit(tmp_path / "run", tmp_path / "entry") == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("overflows", [False, True])
def test_a_backends_smaller_context_is_refused_only_if_it_ended_episodes(tmp_path, capsys, overflows):
    def policy(body):
        return Raw(400, "maximum context length is 4096") if overflows and body["seed"] % 2 else random_player(body)

    run = save_run(tmp_path / "run", policy, "ragen_bandit")
    imposed = {"max_context_tokens": {"protocol": 4096, "used": 2048}, "temperature": {"protocol": 0.5, "used": 1}}
    edit_results(run, lambda results: record(results)["departures"].update(imposed))
    assert submit(run, tmp_path / "entry") == 2 * overflows
    if overflows:
        assert "max_length=4096" in capsys.readouterr().err
    else:
        assert command("leaderboard", tmp_path / "entry", "--out", tmp_path / "site") == 0
        assert "Mine (temperature 1, not 0.5)" in (tmp_path / "site" / "leaderboard.md").read_text()


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Raw(400, "The maximum context length is 256 tokens."), "the server's context was smaller"),
        (Raw(200, {"choices": [{"message": {"content": "hm " * 500}}]}), "replies are past the limit of 400 tokens"),
    ],
)
def test_a_run_whose_server_changed_the_limits_is_refused(tmp_path, capsys, reply, reason):
    def policy(body):
        return random_player(body) if body["seed"] % 50 else reply

    assert submit(save_run(tmp_path / "run", policy, "ragen_bandit", {"check_server": False}), tmp_path / "entry") == 2
    assert reason in capsys.readouterr().err
    assert command("report", tmp_path / "run", "--out", tmp_path / "report.html") == 0
    assert reason.removeprefix("the server's") in (tmp_path / "report.html").read_text()


def test_a_refused_parameter_and_greedy_decoding_are_entered_with_notes(tmp_path):
    def policy(body):
        return Raw(400, "`temperature` is deprecated.") if "temperature" in body else "<answer>Dragon</answer>"

    assert submit(save_run(tmp_path / "run", policy, "ragen_bandit", {"rollouts": 2}), tmp_path / "entry") == 0
    assert read_entry(tmp_path / "entry").tasks["ragen_bandit"].imposed == {"temperature": "dropped"}
    assert command("leaderboard", tmp_path / "entry", "--out", tmp_path / "site") == 0
    table = (tmp_path / "site" / "leaderboard.md").read_text()
    assert "temperature dropped" in table and "identical rollouts on" in table


def test_slips_on_the_command_line(careless_run, tmp_path, capsys):
    def refusal(*words):
        assert submit(*words) == 2
        return capsys.readouterr().err

    run, entry = shutil.copytree(careless_run, tmp_path / "run"), tmp_path / "entry"
    assert "is in use" in refusal(run, run)
    assert "holds no results_DATE.json" in refusal(tmp_path / "nowhere", entry)
    assert "Did you mean 'ragen_bandit'?" in refusal(run, entry, "--trained-on", "ragen_bandits")
    assert "holds a key" in refusal(run, entry, "--note", f"with {API_KEY}")
    assert "one line" in refusal(run, entry, "--name", "two\nlines")
    next(run.rglob("samples_ragen_sokoban*")).unlink()
    assert "--log_samples" in refusal(run, entry)
    [results] = run.rglob("results_*.json")
    shutil.copy(results, run / "results_2020-01-01T00-00-00.json")
    assert "holds 2 runs" in refusal(run, entry)
    assert submit(results, entry, "--tasks", "ragen_bandit") == 0


def test_the_command_pins_the_commit_that_the_hf_backend_recorded(careless_run, tmp_path):
    as_hf = {"model": "hf", "model_args": {"pretrained": "org/model", "token": "hf_secret"}, "model_sha": "12fd25f"}
    edit_results(shutil.copytree(careless_run, tmp_path / "run"), lambda results: results["config"].update(as_hf))
    assert submit(tmp_path / "run", tmp_path / "entry", "--tasks", "ragen_bandit") == 0
    entry = read_entry(tmp_path / "entry")
    assert (entry.model.name, entry.model.revision) == ("org/model", "12fd25f")
    assert json.loads(shlex.split(entry.command)[4]) == {"pretrained": "org/model", "revision": "12fd25f"}


def test_a_contributed_game_with_its_own_environment_is_submitted_and_verified(tmp_path, monkeypatch):
    path = Path("examples/tasks/guess_number.yaml").resolve()
    monkeypatch.setattr(protocol, "shipped_tasks", lambda: {"guess_number": path})
    monkeypatch.setattr(protocol, "load_spec", lambda name: load_spec(path))
    monkeypatch.setattr(protocol, "eligible_spec", protocol.eligible_spec.__wrapped__)
    run = save_run(tmp_path / "run", lambda body: f"<answer>{bisection(body)}</answer>", str(path))
    assert submit(run, tmp_path / "entry") == command("verify", tmp_path / "entry") == 0
    assert read_entry(tmp_path / "entry").tasks["guess_number"].scores["success_rate"] == 1


def test_a_run_from_before_the_prompts_changed_is_entered_under_its_version(tmp_path):
    def as_it_was_recorded(results):
        settings = results["configs"]["ragen_bandit"]["metadata"]["ragen"]["settings"]
        settings |= {"version": 1, "example": "the name of an arm"}
        del settings["prompt_version"], settings["strict"]

    run = save_run(tmp_path / "run", lambda body: "<answer>Dragon</answer>", "ragen_bandit", {"prompt_version": 1})
    assert submit(run, tmp_path / "entry") == 2
    edit_results(run, as_it_was_recorded)
    assert submit(run, tmp_path / "entry") == 0 and read_entry(tmp_path / "entry").tasks["ragen_bandit"].version == 1
