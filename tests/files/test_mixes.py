"""Each task of a group or a mix has its own files."""

import pytest

from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from ragen_tasks.utils.atomic import replacing
from support import write_rows
from support.verl_runs import compose_config
from verl_ext.config.schema import ExtSettings

TASKS = ("agentic_rag_nq", "agentic_rag_hotpotqa")


def test_one_setting_gives_each_task_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = {"mode": "no_retrieval", "answer_column": "gold"}
    for key in ("questions", "train_questions"):
        env[key] = {task: f"{task}-{key}" for task in TASKS}
        for name in env[key].values():
            write_rows(tmp_path / name, [{"question": name, "gold": "a"}])
    tasks = [load_spec(task, {"env": env}).open() for task in TASKS]
    monkeypatch.chdir("/")
    for name, task in zip(TASKS, tasks, strict=True):
        asked = [instance["question"] for split in ("validation", "train") for instance in task.instances(split)]
        assert asked == [f"{name}-questions", f"{name}-train_questions"]


def test_a_task_that_is_left_out_is_refused_unless_it_is_null():
    with pytest.raises(InputError, match="Add agentic_rag_nq, with null"):
        load_spec("agentic_rag_nq", {"env": {"questions": {"agentic_rag_qn": "file"}}})
    usual = load_spec("agentic_rag_nq", {"env": {"questions": {"agentic_rag_nq": None}}})
    assert usual == load_spec("agentic_rag_nq")


def test_column_settings_without_a_file_are_refused():
    with pytest.raises(InputError, match="answer_column is for a question file"):
        load_spec("agentic_rag_mini", {"env": {"answer_column": "gold"}}).open().instances("validation")


def test_hydra_passes_them_on(tmp_path):
    files = ", ".join(f"{task}: {tmp_path}/{task}" for task in TASKS)
    config = compose_config(
        "+ext=agentic_rag", f"ext.tasks=[{','.join(TASKS)}]", f"+ext.env.train_questions={{{files}}}"
    )
    assert [spec.env.train_questions for spec in ExtSettings.of(config.ext).specs()] == [tmp_path / t for t in TASKS]


def test_a_write_that_fails_leaves_no_draft(tmp_path):
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "out") as draft:
        draft.write_text("half")
        raise OSError("The disk is full.")
    assert list(tmp_path.iterdir()) == []
