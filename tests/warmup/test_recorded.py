"""`warmup --from`, and the reader behind it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ragen_tasks.errors import InputError
from ragen_tasks.recorded import successful_episodes
from ragen_tasks.results.lm_eval_output import Results, results_files
from ragen_tasks.spec import load_spec, load_task
from support import ROOT, read_rows, write_rows
from support.evaluation import evaluate
from support.saved_runs import lines_of, save_run
from verl_ext.cli import main
from verl_ext.warmup import cloning, lessons, tiny

RELEASE = ROOT / "tests/releases/0.2.0"
BANDIT = ROOT / "benchmarks/learning/tasks/bandit.yaml"


def warmup(*arguments):
    return main(["warmup", *map(str, arguments)])


def taught(transcript, spec, tokenizer):
    row, _ = cloning.to_row(transcript, spec, tokenizer)
    return tokenizer.decode(row.input_ids[row.loss_mask])


def test_an_evaluation_teaches_a_task_with_no_teacher_and_no_validation_question_leaks(tmp_path, capsys):
    """Both files number their rows from 1, and the validation question is spelt otherwise in the training file."""
    header = "id,question,answer\n"
    (tmp_path / "test.csv").write_text(header + "1,What is <5> + 5?,10\n")
    (tmp_path / "train.csv").write_text(header + "1,What is 1 + 1?,10\n2,What is 2 + 2?,4\n3,what is <5>  + 5,10\n")
    (task := tmp_path / "sums.yaml").write_text(
        "task: agentic_rag_mini\nextends: agentic_rag_mini\nenv: {questions: test.csv, mode: no_retrieval}"
    )
    env = {"questions": str(tmp_path / "train.csv"), "mode": "no_retrieval"}
    run = save_run(tmp_path / "run", lambda _: "<conclusion>10</conclusion>", "agentic_rag_mini", {"env": env})
    assert warmup(task, "--from", run, "--write-episodes", tmp_path / "out.jsonl") == 0
    assert "1 successful episodes of agentic_rag_mini. Left out: 1 on validation instances, and 1 unsuccessful" in (
        capsys.readouterr().out
    )
    [row] = read_rows(tmp_path / "out.jsonl")
    assert "1 + 1" in row["prompt"][0]["content"]

    asked = {"1": "Question: What is 5 + 55?", "2": "Question: WHAT is &lt;5> + 5\nAnswer:"}
    batch = lines_of(tmp_path / "train_1.jsonl", *({"instance": n, "prompt": asked[n], "success": True} for n in asked))
    assert [own.instance for own in successful_episodes(batch, load_task(task)).transcripts] == ["1"]


def test_a_new_model_learns_from_a_training_runs_successes_alone(tmp_path, capsys):
    task = load_task(BANDIT)
    played = lessons.play(task, task.instances("train"), 200, mistakes=0.9, seed=0)
    lessons_ = lessons.play(task, task.instances("train"), 200, mistakes=0, seed=0)
    best = {own.prompt: own.turns[0].reply for own in lessons_}
    rows = [own.model_dump(mode="json") | {"success": own.turns[0].reply != best[own.prompt]} for own in played]
    (tmp_path / "run/transcripts").mkdir(parents=True)
    write_rows(tmp_path / "run/transcripts/train_000001.jsonl", rows)
    write_rows(tmp_path / "run/transcripts/validation_000001.jsonl", [own.model_dump(mode="json") for own in lessons_])
    sizes = ("--steps=60", "--width=32", "--layers=1", "--lr=1e-2")
    assert warmup(BANDIT, "--from", tmp_path / "run", "-o", tmp_path / "model", *sizes) == 0
    assert "Left out: 200 on validation instances" in capsys.readouterr().out
    ragen = {"prompt": "short", "max_tokens": 8, "rollouts": 1}
    scores, _ = evaluate("hf", "ragen_bandit", ragen, model_args=f"pretrained={tmp_path}/model", device="cpu", limit=16)
    assert (scores["success_rate"], scores["malformed_rate"]) == (0, 0)  # the teacher's opposite


def test_an_entry_teaches_only_a_task_that_is_validated_on_other_instances():
    with pytest.raises(InputError, match=r"no episode to learn from: \d+ are on validation instances, and 0 are"):
        successful_episodes(RELEASE / "entry", load_task("ragen_bandit"))
    found = successful_episodes(RELEASE / "entry", load_task("ragen_bandit", env={"high_arm": "Owl"}))  # the same ids
    assert found.transcripts and not found.validation


@pytest.mark.parametrize(("run", "task"), [("tool_results", "tools/ledger"), ("agent_results", "agents/researcher")])
def test_native_calls_and_an_agents_requests_are_taught_in_their_recorded_contexts(run, task, tmp_path):
    [results] = map(Results, results_files(RELEASE / run))
    [[*_, [recorded]]] = results.samples(task.partition("/")[2])
    recorded.instance, recorded.success = "other", True
    if last := recorded.turns[-1].agent_call:
        last.answer["tool_calls"] = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]
    write_rows(tmp_path / "train_000001.jsonl", [recorded.model_dump(mode="json")])
    spec = load_spec("agentic_rag_mini", {"max_tokens": 400, "max_context_tokens": 8000})
    [own] = successful_episodes(tmp_path, spec.open()).transcripts
    lessons.write(tmp_path / "file.jsonl", [own])
    [again] = successful_episodes(tmp_path / "file.jsonl", spec.open()).transcripts
    tokenizer = tiny.new_tokenizer([own])
    assert "<tool_call>" in taught(own, spec, tokenizer) and any(turn.written_calls for turn in own.turns)
    assert [again.context(n) for n in range(len(again.turns))] == [recorded.context(n) for n in range(len(own.turns))]
    assert taught(again, spec, tokenizer) == taught(own, spec, tokenizer)


@settings(max_examples=8, deadline=None)
@given(st.sampled_from(["tags", "tool_calls"]), st.sampled_from(["stack", "full", "window"]), st.integers(0, 99))
def test_a_file_of_episodes_gives_the_sequences_that_the_teacher_would(tmp_path_factory, syntax, memory, seed):
    keys = {"format": syntax, "memory": memory, "prompt": "short", "history": 2 if memory == "window" else None}
    task = load_task("agentic_rag_mini", **keys, env={"train_size": 4, "validation_size": 4})
    played = [own for own in lessons.play(task, task.instances("train"), 4, 0.2, seed) if own.stop_reason]
    lessons.write(file := tmp_path_factory.mktemp("file") / "episodes.jsonl", played)
    if not (won := [own for own in played if own.success]):
        return
    found, tokenizer = successful_episodes(file, task), tiny.new_tokenizer(played)
    assert found.unsuccessful == len(played) - len(won)
    for read, own in zip(found.transcripts, won, strict=True):
        replies = (sorted(taught(one, task.spec, tokenizer).split("<|end|>")) for one in (read, own))
        assert next(replies) == next(replies)
        assert all(read.context(n) == own.context(n) for n in range(len(own.turns)))
        assert memory == "window" or [t.observation for t in read.turns[:-1]] == [t.observation for t in own.turns[:-1]]


def test_a_file_of_an_earlier_release_is_read():
    [own, *_] = successful_episodes(RELEASE / "episodes.jsonl", load_task("agentic_rag_mini")).transcripts
    assert own.turns[0].reply == "<search> supplier of Zapata</search>" and "Zapata" in own.turns[0].observation


def test_malformed_replies_are_not_taught_and_a_truncated_one_is_not_taught_to_end(tmp_path):
    turns = [{"reply": "junk", "well_formed": False}, {"reply": "<think>so</think>b", "cut": True}, {"reply": "c"}]
    task = load_task("ragen_bandit")
    file = lines_of(tmp_path / "mine.jsonl", {"instance": "x", "success": True, "turns": turns})
    [own] = successful_episodes(file, task).transcripts
    tokenizer = tiny.new_tokenizer([own])
    assert taught(own, task.spec, tokenizer) == "<think>so</think>bc<|end|>"
    tokenizer = tiny.new_tokenizer([own])
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    assert taught(own, task.spec, tokenizer) == "so</think>b</think>c<|end|>"


ASKED, SAID = [{"role": "user", "content": "Go."}], [{"role": "assistant", "content": "Up"}]


@pytest.mark.parametrize(
    ("line", "arguments", "said"),
    [
        ({"prompt": "Go.", "completion": "Up"}, "ragen_bandit", "line 2 is not a turn"),
        ({"prompt": ASKED, "completion": ASKED}, "ragen_bandit", "line 2 is not a turn"),
        ({"prompt": [{"role": "user"}], "completion": SAID}, "ragen_bandit", "line 2 is not a turn"),
        ({"prompt": ASKED, "completion": SAID, "task": "b"}, "ragen_bandit", "only of a, b"),
        ({"prompt": ASKED, "completion": SAID, "task": "a"}, "ragen_bandit ragen_sokoban", "Name one task"),
        ({}, "ragen_bandit --mistakes=0.1", "for the teacher"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, line, arguments, said):
    first = {"prompt": ASKED, "completion": SAID, "task": "a"}
    (file := tmp_path / "turns.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(line)}\n")
    assert warmup(*arguments.split(), "--from", file, "-o", tmp_path / "model") == 2
    assert said in capsys.readouterr().err and not (tmp_path / "model").exists()
