import re

import pytest

from ragen_tasks.errors import InputError
from ragen_tasks.spec import build_spec, load_spec, shipped_tasks


@pytest.mark.parametrize("name", shipped_tasks())
def test_every_shipped_task_is_named_as_its_file_and_has_a_version_of_its_own(name):
    assert load_spec(name).task == name
    assert re.search(r"(?m)^version: \d+$", shipped_tasks()[name].read_text())


def test_layers_merge_and_paths_follow_the_file_that_wrote_them(tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.yaml").write_text("task: a\nextends: agentic_rag_mini\nenv: {corpus: c.jsonl, top_k: 5}")
    (tmp_path / "b.yaml").write_bytes(b"\xef\xbb\xbftask: b\r\nextends: base/a.yaml\r\nmetadata: {version: 3}\r\n")
    monkeypatch.chdir(tmp_path.parent)
    spec = load_spec(tmp_path / "b.yaml", {"rollouts": 2, "env": {"questions": "q.jsonl"}})
    assert (spec.task, spec.version, spec.rollouts, spec.max_turns, spec.env.top_k) == ("b", 3, 2, 10, 5)
    assert (spec.env.corpus, spec.env.questions) == (tmp_path / "base/c.jsonl", tmp_path.parent / "q.jsonl")


def test_a_relative_path_is_refused_when_the_yamls_folder_is_unknown(tmp_path):
    config = {"task": "mine", "extends": "agentic_rag_mini"}  # as `lm_eval --tasks folder/mine.yaml` passes it on
    assert build_spec({**config, "env": {"corpus": str(tmp_path / "c")}}, None).env.corpus == tmp_path / "c"
    with pytest.raises(InputError, match="--include_path"):
        build_spec({**config, "env": {"corpus": "c"}}, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task: mine\nextends: ragen_sokoban\nrolouts: 2", "unknown key 'rolouts'. Did you mean 'rollouts'?"),
        (
            "task: mine\nextends: agentic_rag_mini\nenv: {Corpus: x}",
            "env: unknown key 'Corpus'. Did you mean 'corpus'?",
        ),
        ("task: mine\nextends: ragen_sokoban\nrollouts: 0", "rollouts: Input should be greater than 0, not 0"),
        ("task: mine\nextends: ragen_sokoban\nmax_tokens: 5000", "Raise max_context_tokens"),
        ("task: mine\nextends: ragen_sokoban\nformat_version: 2", "format_version"),
        ("task: mine\nextends: ragen_sokoban\nenv: levels.xsb", "`env` must hold keys"),
        ("extends: ragen_sokobn", "Did you mean 'ragen_sokoban'?"),
        ("extends: mine.yaml", "extends itself"),
        ("kind: sokobn", "Did you mean 'sokoban'?"),
        ("task: mine", "add `extends:`"),
        ("extends: ragen_sokoban", "add `task:`"),
        ("task: mine\nextends: ragen_sokoban\nenv: {levels: a}\nenv: {}", "line 4 repeats the key 'env'"),
        ("task: [", "not valid YAML"),
        ("", "must hold keys"),
        ("task: 2026-13-01", "line 1: month must be in 1..12"),
        ("task:\xa0mine\nextends: x", "Line 1 has a no-break space"),
        ("env:\n\tseed: 1", "Line 2 is indented with a tab"),
        ("task: \0", "Save the file in UTF-8"),
        ("#" * (2**20 + 1), "over 1 MiB"),
        ("env: " + "[" * 10_000, "line 1 is nested over 50 deep"),
        ("env: &a [*a]", "aliases stand for over 1,000,000 values"),
        ("0: &0 x\n" + "".join(f"{n + 1}: &{n + 1} [{f'*{n},' * 10}]\n" for n in range(9)), "by line 7, its aliases"),
    ],
    ids=lambda value: value[:40],
)
def test_a_fault_names_the_file_and_the_fix(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=f"(?s)mine.yaml.*{re.escape(message)}"):
        load_spec(tmp_path / "mine.yaml")


def test_aliases_work_and_a_long_chain_of_files_is_refused(tmp_path):
    (tmp_path / "0.yaml").write_text("task: a\nextends: ragen_sokoban\nmax_turns: &n 3\nrollouts: *n")
    for number in range(1, 60):
        (tmp_path / f"{number}.yaml").write_text(f"task: a\nextends: {number - 1}.yaml")
    assert load_spec(tmp_path / "20.yaml").rollouts == 3
    with pytest.raises(InputError, match=r"59\.yaml extends a chain of over 50 files"):
        load_spec(tmp_path / "59.yaml")
