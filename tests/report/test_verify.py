import gzip
import json
import random
import shutil

import pytest

from ragen_tasks.episode import Script, rollout
from ragen_tasks.errors import InputError
from ragen_tasks.leaderboard import entry as stored_format
from ragen_tasks.leaderboard.entry import StoredEpisode, read_episodes
from ragen_tasks.leaderboard.protocol import Protocol
from ragen_tasks.leaderboard.verify import beats_the_ceiling, checksum, replay, replay_task, stored
from ragen_tasks.spec import load_spec
from ragen_tasks.utils.threads import run_blocking
from support import ROOT, write_rows
from support.saved_runs import command

TASK = "ragen_sokoban_paper"


@pytest.fixture
def entry(careless_entry, tmp_path):
    """With its episodes unpacked."""
    folder = shutil.copytree(careless_entry, tmp_path / "entry")
    for path in list(folder.glob("*.gz")):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    edit_entry(folder, lambda values: values.update(tasks={TASK: None, **values["tasks"]}))  # its faults come first
    return folder


@pytest.fixture
def refusal(entry, capsys):
    def verify():
        assert command("verify", entry) == 1
        return capsys.readouterr().err

    return verify


def rows_of(entry):
    return [episode.model_dump(mode="json") for _, episode in read_episodes(entry, TASK)]


def edit_entry(entry, change):
    values = json.loads((entry / "entry.json").read_text())
    change(values)
    (entry / "entry.json").write_text(json.dumps(values))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda row: row["turns"][0].update(reply="<answer>Up</answer>"), "turn 1: the hash of what followed"),
        (lambda row: row["turns"][1].update(reward=10.9), "turn 2: the reward is recorded as 10.9"),
        (lambda row: row["turns"][0].update(penalty=-0.5), "turn 1: the penalty"),
        (lambda row: row["turns"][0].update(context="00000000"), "turn 1: the hash of the next context"),
        (lambda row: row.update(success=True), "success is recorded as True"),
        (lambda row: row.update(stop_reason="finished"), "the ending is recorded as 'finished'"),
        (lambda row: row.update(stop_reason="failed"), "the ending is recorded as 'failed'"),
        (lambda row: row["turns"].pop(), "replay gives 'an open episode'"),
        (lambda row: row["turns"].append(row["turns"][0]), "comes after the episode's end"),
        (lambda row: row.update(prompt="00000000"), "the prompt's hash"),
        (lambda row: row.update(instance="9999"), "is foreign: the task has no such instance"),
        (lambda row: row.update(rollout=1), "is foreign: the run has rollouts 0 to 0"),
    ],
)
def test_a_changed_episode_is_named_even_with_a_new_checksum(entry, refusal, change, reason):
    rows = rows_of(entry)
    line, row = next((line, row) for line, row in enumerate(rows, start=1) if line > 9 and not row["success"])
    change(row)
    row["checksum"] = checksum(StoredEpisode.model_validate(row))
    write_rows(entry / f"{TASK}.jsonl", rows)
    message = refusal()
    assert f"line {line}: {TASK} instance '{row['instance']}', rollout {row['rollout']}" in message
    assert reason in message


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda rows: rows[1]["turns"][0].update(reply=rows[1]["turns"][0]["reply"] + " "), "0: a reply or another"),
        (lambda rows: rows[1]["turns"][0].update(reply_tokens=99), "0: a reply or another field was changed"),
        (lambda rows: rows.pop(1), "0 is missing. 255 of the 256"),
        (lambda rows: rows.append(rows[1]), "0 is repeated"),
    ],
)
def test_changes_that_leave_each_game_as_it_was(entry, refusal, change, reason):
    rows = rows_of(entry)
    change(rows)
    write_rows(entry / f"{TASK}.jsonl", rows)
    assert f"instance '124', rollout {reason}" in refusal()


def test_losses_cannot_be_hidden_as_server_failures(entry, refusal):
    rows = rows_of(entry)
    for row in (row for row in rows if not row["success"]):
        row.update(turns=[], stop_reason="failed")
        row["checksum"] = checksum(StoredEpisode.model_validate(row))
    write_rows(entry / f"{TASK}.jsonl", rows)
    edit_entry(entry, lambda values: values["tasks"][TASK].update(scores={"success_rate": 1}))
    assert f"recorded as 1.0, but replay gives {sum(row['success'] for row in rows) / 256}" in refusal()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda values, task: task["scores"].update(success_rate=0.9), "'success_rate' is recorded as 0.9"),
        (lambda values, task: task["scores"].update(success_rate_stderr=0), "'success_rate_stderr' is recorded"),
        (lambda values, task: task["scores"].update(success_floor=0), "'success_floor' is recorded"),
        (lambda values, task: task["scores"].update(iq=200), "replay gives no such score"),
        (lambda values, task: task["scores"].clear(), "has no success_rate"),
        (lambda values, task: task.update(rollouts=16), "rollout 1 is missing"),
        (lambda values, task: task.update(rollouts=10**9), "less than or equal to 64"),
        (lambda values, task: task.update(version=3), "another protocol: its version is 3"),
        (lambda values, task: task.update(max_tokens=8192), "another protocol: its max_tokens"),
        (lambda values, task: task.update(temperature=0), "another protocol: its temperature"),
        (lambda values, task: values["sampling"].update(gen_kwargs={"top_k": 1}), "it samples with ['top_k']"),
        (lambda values, task: task.update(digest="0" * 16), "another protocol: its digest"),
        (lambda values, task: values.update(tasks={"ragen_sokoban": task}), "ragen_sokoban claims another protocol"),
        (lambda values, task: values.update(tasks={"agentic_rag_nq": task}), "is no protocol"),
        (lambda values, task: values.update(command=values["command"] + "; echo more"), "`command` is not"),
        (lambda values, task: values.update(format_version=99), "Upgrade"),
    ],
)
def test_a_changed_claim_is_refused(entry, refusal, change, reason):
    edit_entry(entry, lambda values: change(values, values["tasks"][TASK]))
    assert reason in refusal()


def test_a_task_that_the_entry_brings_is_never_loaded(entry, refusal):
    (entry / "env.py").write_text(f"open({str(entry / 'ran')!r}, 'w')")
    (entry / "mine.yaml").write_text("task: mine\ninstructions: Go.\nenv_id: env.py:Env")
    edit_entry(entry, lambda values: values.update(tasks={str(entry / "mine.yaml"): values["tasks"][TASK]}))
    assert "is no protocol" in refusal()
    assert not (entry / "ran").exists()


def test_files_as_git_on_windows_or_an_editor_leaves_them(entry, capsys):
    for path in entry.iterdir():
        lines = path.read_bytes().splitlines()
        path.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines if path.suffix == ".json" else lines[::-1]))
    assert command("verify", entry) == 0
    assert "cannot show that the named model wrote them" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("packed", "reason"),
    [
        (gzip.compress((b" " * (1 << 20) + b"\n") * 9), "holds over 8 MiB"),
        (gzip.compress(b'{"turns": [%b]}' % b",".join([b"{}"] * 500_000)), "line 1 has over 1,000 turns"),
        (gzip.compress(b'{"turns": []}\n' + b"x" * (5 << 20)), "line 1: instance"),  # it checks as it reads
        (gzip.compress(b"x" * (5 << 20)), "line 1 has over 4 MiB"),
        (gzip.compress(b"\n" * 100_001), "over 100,000 lines"),
        (gzip.compress(b"[" * 100_000), "line 1 is not valid JSON"),
        (gzip.compress(b'\n{"success": true, "success": false}'), "line 2 is not valid JSON (a key is repeated)"),
        (gzip.compress("{}".encode("utf-16")), "not UTF-8"),
        (gzip.compress(b"{}" * 100)[:-9], "Cannot read"),
        (b"version https://git-lfs", "Not a gzipped file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_and_oversized_files(entry, refusal, monkeypatch, packed, reason):
    monkeypatch.setattr(stored_format, "MAX_EPISODES_BYTES", 8 << 20)
    (entry / f"{TASK}.jsonl").unlink()
    (entry / f"{TASK}.jsonl.gz").write_bytes(packed)
    assert reason in refusal()


def test_links_doubles_and_strays(entry, refusal, careless_entry, capsys):
    shutil.copy(careless_entry / f"{TASK}.jsonl.gz", entry)
    assert "has 2 of them" in refusal()
    (entry / f"{TASK}.jsonl.gz").unlink()
    (entry / f"{TASK}.jsonl").symlink_to((entry / f"{TASK}.jsonl").rename(entry.parent / "elsewhere"))
    assert "is a link" in refusal()

    shutil.copytree(careless_entry, entry.parent / "sound")
    (entry / "entry.json").unlink()
    assert command("verify", entry.parent) == 1
    out, err = capsys.readouterr()
    assert ("entry.json is missing" in err, out.count("ok  ")) == (True, 2)


def test_an_entry_of_format_1_from_a_real_model_still_verifies():
    assert command("verify", ROOT / "leaderboard" / "smollm2-135m-instruct") == 0


def test_an_episode_does_not_verify_under_another_pop_rule():
    replies = iter(["<search>a</search>", "<search>b</search>", "<summary>c</summary>", "<answer>d</answer>"])
    one = load_spec("agentic_rag_mini", {"pop_rule": "one"}).open()
    protocol = Protocol("agentic_rag_mini")
    instance = next(iter(protocol.instances.values()))
    transcript = run_blocking(rollout(one.episode(instance), Script(replies)))
    transcript.prompt = protocol.task.start(instance).transcript.prompt  # so that only the pops differ
    with pytest.raises(InputError, match="turn 3: the hash of the next context"):
        run_blocking(replay(protocol, stored(transcript), "it"))


def test_an_entry_whose_keys_a_formatter_reordered_still_verifies(entry):
    values = json.loads((entry / "entry.json").read_text(), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    (entry / "entry.json").write_text(json.dumps(values, indent="\t"))
    assert command("verify", entry) == 0


def test_an_invisible_character_is_named(entry, refusal):
    edit_entry(entry, lambda values: values.update(note="Copied\xa0text"))
    assert r"invisible character '\xa0'" in refusal()


def test_plans_that_were_tried_out_on_the_slips_beat_the_ceiling_and_optimal_play_does_not():
    protocol = Protocol("ragen_frozenlake")
    protocol.instances = dict(list(protocol.instances.items())[:40])
    task, rng = protocol.task, random.Random(0)

    def honest(instance):
        episode = task.start(instance)
        for reply in task.teacher(episode, instance, rng, 0):
            episode.step(reply)
            if episode.done:
                return episode.transcript

    def memorised(instance):
        for _ in range(60):
            plans = [" || ".join(rng.choices(["Up", "Down", "Left", "Right"], k=10)) for _ in range(5)]
            transcript = run_blocking(
                rollout(task.episode(instance), Script(f"<answer>{one}</answer>" for one in plans))
            )
            if transcript.success:
                break
        return transcript

    for player, is_marked in ((honest, False), (memorised, True)):
        episodes = [("here", stored(player(instance))) for instance in protocol.instances.values()]
        assert beats_the_ceiling(replay_task(protocol, 1, episodes), 1) == is_marked
