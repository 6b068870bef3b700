"""Users' questions and corpora."""

import json
import re
from unittest.mock import patch

import pytest

from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import reference_path, reference_rows, write_rows
from verl_ext.memory.questions import read_questions
from verl_ext.retrieval import BM25Retriever, Passage, read_corpus

PASSAGES = [Passage("Cats", "Cats purr."), Passage("Dogs", "Dogs are barking."), Passage("Pups", "Dogs are barking.")]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q?", "answer": 1984},
        {" Question": " Q? ", "ANSWER": "1984"},
        {"question": "Q?", "golden_answers": ["1984", "1984"]},
        {"question": "Q?", "answer": "1984", "answer_aliases": []},
        {"question_text": "Q?", "answers_objects": [{"number": "", "spans": ["1984"]}]},
    ],
)
def test_question_layouts(tmp_path, row):
    assert read_questions(write_rows(tmp_path / "q", [row])) == [{"id": "0", "question": "Q?", "answers": ["1984"]}]


@pytest.mark.parametrize(
    "row",
    [
        {"contents": '"T"\nbody'},
        {"contents": "T\r\nbody"},
        {"title": "T", "text": "body"},
        {"Title": "T", "contents": "body"},
    ],
)
def test_corpus_layouts(tmp_path, row):
    assert read_corpus(write_rows(tmp_path / "c", [row])) == [Passage("T", "body")]


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_byte_order_mark_line_endings_and_blank_lines_change_nothing(tmp_path, end):
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in ("é\u2028é", "b")]
    (tmp_path / "c").write_bytes(end.join([lines[0], "", lines[1], " ", ""]).encode("utf-8-sig"))
    assert read_corpus(tmp_path / "c") == [Passage("", "é\u2028é"), Passage("", "b")]


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_questions, b'\n{"question": "Q?"}', "line 2 has no answer"),
        (read_questions, b'{"prompt": "Q?", "answer": "a"}', "line 1 has no question"),
        (read_questions, b'{"question": "Q?", "answer": 1.50}', "line 1: the answer 1.5 is not text"),
        (read_questions, b"question,answer", "line 1 is not valid JSON"),
        (read_questions, b"[" * 100_000, "line 1 is not valid JSON"),
        (read_questions, b'[{"question": "Q?"}]', "line 1 holds a list"),
        (read_questions, "{}".encode("utf-16"), "line 1 is not UTF-8"),
        (read_questions, b"\n", "holds no questions"),
        (read_corpus, b'{"text": "a"}\n{"body": "b"}', "line 2 has no passage"),
        (read_corpus, b"x" * 16_000_001, "line 1 has over 16,000,000 characters"),
        (read_corpus, b"", "holds no passages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, read, content, message):
    (tmp_path / "mine.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=f"mine.jsonl.*{re.escape(message)}"):
        read(tmp_path / "mine.jsonl")


def test_a_title_key_is_kept_beside_contents_of_several_lines(tmp_path):
    rows = [{"title": "T", "contents": "one\ntwo"}, {"title": "T", "contents": '"T"\ntwo'}]
    assert read_corpus(write_rows(tmp_path / "c", rows)) == [Passage("T", "one\ntwo"), Passage("T", "two")]


def test_a_corpus_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match="larger than 1 GiB"):
        read_corpus(tmp_path / "big")


def test_bm25_stems_breaks_ties_by_order_and_returns_only_matches():
    found = BM25Retriever(PASSAGES).search(["BARKS", "pups bark", "unicorn", "the ?"], top_k=3)
    assert found == [PASSAGES[1:], PASSAGES[:0:-1], [], []]


def test_bm25_finds_the_evidence_for_real_questions():
    rows = reference_rows("qa/hotpotqa_dev_500.jsonl")
    questions = read_questions(reference_path("qa/hotpotqa_dev_500.jsonl"))
    found = BM25Retriever(read_corpus(reference_path("qa/corpus.jsonl"))).search([q["question"] for q in questions], 5)
    hits = [
        context["title"] in {passage.title for passage in passages}
        for row, passages in zip(rows, found, strict=True)
        for context in row["contexts"]
        if context["is_supporting"]
    ]
    assert sum(hits) / len(hits) > 0.7


def test_the_searches_of_one_step_are_one_call(tmp_path):
    env = {
        "questions": write_rows(tmp_path / "q", [{"question": "Q?", "answer": "a"}]),
        "corpus": write_rows(tmp_path / "c", [passage._asdict() for passage in PASSAGES]),
        "top_k": 1,
    }
    task = load_spec("agentic_rag_mini", {"env": env}).open()
    episodes = [task.start(task.instances("validation")[0], rollout) for rollout in range(3)]
    with patch.object(BM25Retriever, "search", autospec=True, side_effect=BM25Retriever.search) as search:
        task.step(episodes, ["<search>cat</search>", "<plan>rest</plan>", "<search>dog</search>"])
    assert search.call_count == 1
    assert [e.messages()[-1]["content"] for e in episodes] == [
        "[1] Cats: Cats purr.",
        "Go on.",
        "[1] Dogs: Dogs are barking.",
    ]


@pytest.mark.parametrize(("given", "missing"), [("questions", "env.corpus"), ("corpus", "env.questions")])
def test_half_of_a_users_data_is_never_mixed_with_the_made_up_worlds(tmp_path, given, missing):
    path = write_rows(tmp_path / "f", [{"question": "Q?", "answer": "a", "text": "t"}])
    with pytest.raises(InputError, match=missing):
        load_spec("agentic_rag_mini", {"env": {given: path}}).open().instances("validation")
