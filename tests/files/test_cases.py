"""Small made-up files, each with a fault that a public file has too, read as a task reads them."""

import asyncio
import json
from pathlib import Path

import pytest

from ragen_tasks.data.questions.question import Question
from ragen_tasks.envs.qa.scores import scores_of
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.corpus import open_corpus
from ragen_tasks.spec import load_spec

CASES = Path(__file__).parent / "cases"


def case(name):
    [path] = (path for path in (CASES / name).iterdir() if path.name != "expected.json")
    return path, json.loads((CASES / name / "expected.json").read_bytes())


def open_task(path, **env):
    return load_spec(
        "agentic_rag_mini", {"env": {"questions": path, "mode": "no_retrieval", **env}, "encoding": "cp1252"}
    ).open()


def pairs(task):
    return [[instance["question"], instance["answers"]] for instance in task.instances("validation")]


@pytest.mark.parametrize(
    "name", ["answer_split", "excel_windows", "extra_info_answers", "possible_answers", "squad_json"]
)
def test_questions(name, caplog):
    path, expected = case(name)
    assert pairs(open_task(path)) == expected
    assert not caplog.messages


@pytest.mark.parametrize("name", ["curly_apostrophe", "year_as_float"])
def test_replies(name):
    path, expected = case(name)
    task = open_task(path)
    instances = task.instances("validation")
    for kind, replies in expected.items():
        for instance, reply in zip(instances, replies, strict=True):
            assert scores_of(reply, Question.of(instance), task.resources()["normalization"])["em"] == (
                kind == "right replies"
            )


def test_joined_aliases(caplog):
    path, expected = case("joined_aliases")
    assert pairs(open_task(path, answer_separator="|"))[0][1] == expected["with it"] and not caplog.messages
    with pytest.raises(InputError, match=r"set env\.answer_separator to '\|'"):
        pairs(open_task(path))


def test_numpy_cells():
    path, expected = case("numpy_cells")
    for column in ("reference", "answer_objects"):
        assert pairs(open_task(path, answer_column=column)) == expected["with env.answer_column: reference"]
    with pytest.raises(InputError, match=r"Set env\.answer_column to one of .*'answer_objects', 'reference'"):
        pairs(open_task(path))


def test_one_blank_answer(tmp_path, caplog):
    path, expected = case("one_blank_answer")
    with pytest.raises(InputError, match=r"(?s)1 of 2 cannot be used.*line 2 has no answer"):
        pairs(open_task(path))
    good, blank = path.read_text().splitlines(keepends=True)
    (tmp_path / "q").write_text(good * 99 + blank)
    assert pairs(task := open_task(tmp_path / "q")) == expected["questions"] * 99
    assert task.resources()["questions_skipped"] == 1 and "line 100 has no answer" in caplog.text


@pytest.mark.parametrize("name", ["corpus_array", "corpus_empty_row", "corpus_tsv"])
def test_corpora(name):
    path, expected = case(name)
    corpus = open_corpus(path)
    assert [list(passage) for passage in corpus] == expected
    assert corpus.describe().get("skipped", 0) == (name == "corpus_empty_row")


def test_bm25_chinese():
    path, expected = case("bm25_chinese")
    task = open_task(case("squad_json")[0], mode="agent", corpus=path)
    search = task.search_for(Question.of(task.instances("validation")[0]))
    assert asyncio.run(search(expected["query"]))[0].text == expected["first hit"]


@pytest.mark.parametrize("name", ["slc", "tab_indented_level"])
def test_levels(name):
    path, expected = case(name)
    task = load_spec("ragen_sokoban", {"env": {"levels": path}}).open()
    assert [instance["board"] for instance in task.instances("validation")] == expected
