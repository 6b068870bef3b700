"""Users' question files. No file here has a telling name: the content decides."""

import csv
import gzip
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ragen_tasks.data.questions.columns import ColumnSettings
from ragen_tasks.data.questions.reading import read_questions
from ragen_tasks.envs.qa.results import support_recall
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Corpus, Passage
from ragen_tasks.retrieval.corpus import open_corpus, pooled_corpus
from support import reference_path, write_rows

WHOLE = ColumnSettings(answer_separator=False)
ASKED = {"question": "Q?", "answer": "1984"}
INSTRUCTIONS = "Search with <search> and </search>. Answer like <answer> Oslo </answer>. Question: Q?\n"
GOLD, OTHER = Passage("Gold", "One. Two."), Passage("Other", "Three.")
PARAGRAPHS = [
    {"title": "Gold", "paragraph_text": "One. Two.", "is_supporting": True},
    {"title": "Other", "paragraph_text": "Three.", "is_supporting": False},
]
FACTS = {"title": ["Gold", "Gold"], "sent_id": [0, 1]}
SENTENCES = [["One.", " Two."], ["Three."]]


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def write_array(path, rows):
    path.write_text(json.dumps(rows, indent=2), encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.mark.parametrize("write", [write_rows, write_array, write_parquet])
@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q?", "answer": 1984},
        {" Question": " Q? ", "ANSWER": "1984"},
        {"question": "Q?", "golden_answers": ["1984", "1984"], "metadata": None},
        {"question": "Q?", "answer": "1984", "answer_aliases": [], "context": "A note."},
        {"Question Text": "Q?", "Correct answer": 1984.0},
        {"inputs": {"question": "Q?"}, "outputs": {"answer": "1984"}},
        {"messages": [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "1984"}]},
        {"Question": "Q?", "Answer": {"Value": "1984", "Aliases": ["1984"], "Type": "Numerical"}},  # TriviaQA
        {"input": "Q?", "output": [{"answer": "1984"}, {"provenance": [{"title": "T"}]}]},  # KILT
        {"question": "Q?", "answers": {"text": ["1984"], "answer_start": [0]}},  # SQuAD on the hub
        {"question_text": "Q?", "answers_objects": [{"number": "", "spans": ["1984"]}]},
        {"prompt": [{"role": "user", "content": INSTRUCTIONS}], "reward_model": {"ground_truth": {"target": ["1984"]}}},
        {
            "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q?"}],
            "reward_model": {"style": "rule", "ground_truth": "1984"},
        },
        {
            "prompt": [{"role": "user", "content": "Q? Think step by step."}],
            "extra_info": {"question": "Q?"},
            "reward_model": {"ground_truth": '["1984"]'},
        },
    ],
)
def test_layouts(tmp_path, write, row):
    [question] = read_questions(write(tmp_path / "q", [row]))
    assert question.items() >= {"id": "0", "question": "Q?", "answers": ["1984"]}.items()


@pytest.mark.parametrize("write", [write_rows, write_array])
@pytest.mark.parametrize(
    "evidence",
    [
        {"paragraphs": PARAGRAPHS},
        {"contexts": PARAGRAPHS},
        {"positive_ctxs": [GOLD._asdict()], "hard_negative_ctxs": [OTHER._asdict()]},
        {"context": [["Gold", SENTENCES[0]], ["Other", SENTENCES[1]]], "supporting_facts": [["Gold", 0], ["Gold", 1]]},
        {"context": {"title": ["Gold", "Other"], "sentences": SENTENCES}, "supporting_facts": FACTS},
        {"metadata": {"context": {"title": ["Gold", "Other"], "content": SENTENCES}, "supporting_facts": FACTS}},
    ],
    ids=["MuSiQue", "IRCoT", "DPR", "HotpotQA", "hub", "FlashRAG"],
)
def test_own_passages_are_pooled_and_the_supporting_ones_known(tmp_path, write, evidence):
    path = write(tmp_path / "q", [ASKED | evidence] * 2)
    questions = read_questions(path)
    assert [question["supporting"] for question in questions] == [[list(GOLD)]] * 2
    assert list(pooled_corpus(path)) == list(open_corpus(path)) == [GOLD, OTHER]
    assert read_questions(write_rows(tmp_path / "again", [{"format_version": 1, **q} for q in questions])) == questions


def test_supporting_passages_alone_are_no_corpus(tmp_path):
    row = ASKED | {"metadata": {"question_decomposition": [{"support_paragraph": PARAGRAPHS[0]}]}}
    path = write_rows(tmp_path / "q", [ASKED | {"paragraphs": PARAGRAPHS}, row])
    assert read_questions(path)[1]["supporting"] == [list(GOLD)]
    with pytest.raises(InputError, match="line 2 has no passages of its own"):
        pooled_corpus(path)


def test_search_r1s_merged_parquet_keeps_every_question_apart(tmp_path):
    metadata = {"supporting_facts": FACTS, "context": None, "question_decomposition": None}
    rows = [{"id": "train_0", **ASKED, "metadata": value} for value in (metadata, None, dict.fromkeys(metadata))]
    questions = read_questions(write_parquet(tmp_path / "q", rows))
    assert [(q["id"], q.get("supporting")) for q in questions] == [
        ("train_0", [["Gold", ""]]),
        ("train_0#1", None),
        ("train_0#2", None),
    ]


CELLS = st.text(st.sampled_from('ab1é ,;\t|"\n'), min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff", "My questions\n\n", "sep=;\n"]),
)
def test_whatever_a_spreadsheet_writes_comes_back(tmp_path_factory, pairs, delimiter, end, top):
    text = io.StringIO()
    rows = [("", "Prompt", " ANSWER"), *((number, *pair) for number, pair in enumerate(pairs)), ("", "", "")]
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerows(rows)
    path = tmp_path_factory.getbasetemp() / "sheet"
    path.write_bytes((top + text.getvalue()).encode())
    assert [(q["question"], *q["answers"]) for q in read_questions(path, WHOLE)] == pairs


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("007", ["007"]),
        ("1.50", ["1.50"]),
        ("None", ["None"]),
        ("[REC]", ["[REC]"]),
        ('["Oslo", "\\u00c5s"]', ["Oslo", "Ås"]),
        ("""['Oslo', "Bo's"]""", ["Oslo", "Bo's"]),
        ("['Oslo' 'Christiania']", ["Oslo", "Christiania"]),
        ("('Oslo', 'Christiania')", ["Oslo", "Christiania"]),
        ("{'Oslo', 'Christiania'}", ["Christiania", "Oslo"]),
        ("['Oslo', 1624, None]", ["Oslo", "1624"]),
        ("[np.str_('array(1)')]", ["array(1)"]),
        ("{'text': array(['Oslo'], dtype=object), 'answer_start': array([3], dtype=int32)}", ["Oslo"]),
        ("[{'spans': array(['a'], dtype='<U1')}\n {'spans': ['b']}]", ["a", "b"]),
        ('{"city": "Oslo"}', ['{"city": "Oslo"}']),
        ("(3, 4)", ["(3, 4)"]),
        ("('Weird Al')", ["('Weird Al')"]),
    ],
)
def test_a_cell_keeps_its_spelling_unless_it_is_a_printed_list(tmp_path, cell, answers):
    with (tmp_path / "q").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), ("Q?", cell)])
    assert read_questions(tmp_path / "q", WHOLE)[0]["answers"] == answers


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'\n{"question": "Q?"}', "line 2 has no answer"),
        (b'{"task": "Q?", "answer": "a"}', "line 1 has no question"),
        (b'{"question": "Q?", "answer": {"city": "a"}}', "line 1: the answer {'city': 'a'} is in no layout"),
        (b'{"question": "Q?", "answer": [["a"], ["b"]]}', "has several parts"),
        (b'{"train": [{"q": "Q?"}], "test": [{"q": "Q?"}]}', "'train' and 'test' both hold rows"),
        (b"```csv\nquestion,answer\nQ?,a\n```", "code fence"),
        (b'{"question": "Q?", "answer": "a", "context": [["T"]]}', "line 1: its passages"),
        (b'{"question": "Q?", "answer": "a", "format_version": 2}', "line 1 has format 2"),
        (b'{"question": "Q?", "answers": [], "format_version": 1}', "line 1 has no answer"),
        (b'[\n{"question": "Q?", "answer": "a"},\n\n{"question": "Q?"}]', "line 4, entry 2 has no answer"),
        (b'[\n{"question": "Q?", "answer": "a"}\n', "line 3, entry 1 is not valid JSON"),
        (b'[["Q?"]]', "line 1, entry 1 holds a list"),
        (b"[" * 100_000, "line 1, entry 1 is not valid JSON"),
        (b'question,answer\n"Q\n?",a\nQ?,\n', "line 4 has no answer"),
        (b"question,answer\nIn 1984, who?,a", "line 2 has more cells than the header"),
        (b'question,answer\n"Q?,a\nQ?,b', "line 2 is not valid CSV"),
        (b"question,answer,Answer\nQ?,a,b", "line 1 has two columns named 'answer'"),
        (b"Who?,Ada", "nor CSV with a header"),
        ("question,answer\n灯塔是谁设计的,林小满".encode("gbk"), "line 2 is not UTF-8"),
        ("question,answer\nWho?,Пушкин родился в июне".encode("cp1251"), "line 2 is not UTF-8"),
        (b"PAR1 and no more", "not a whole Parquet file"),
        (gzip.compress(b"{}")[:-4], "not a complete gzip file"),
        (b"PK\x03\x04", "workbook"),
        (b"question,answer\n", "holds no questions"),
        (b"\n", "holds no questions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "mine").write_bytes(content)
    with pytest.raises(InputError, match=f"mine.*{re.escape(message)}"):
        read_questions(tmp_path / "mine")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(InputError, match="larger than 2 GiB"):
        read_questions(tmp_path / "big")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("2wiki_dev_b_430.jsonl", 430),
        ("2wiki_native_sample.json", 2),
        ("hotpotqa_train_100.json", 100),
        ("musique_dev_40.jsonl", 40),
        ("musique_train_100.json", 100),
    ],
)
def test_real_files_and_their_evidence(name, count):
    path = reference_path(f"qa/{name}")
    questions, pool = read_questions(path), set(pooled_corpus(path))
    assert len(questions) == count
    assert all(2 <= len(q["supporting"]) <= 4 and pool >= {*map(tuple, q["supporting"])} for q in questions)


def test_real_parquet():
    assert len(read_questions(reference_path("qa/bamboogle.parquet"))) == 125


def test_a_real_corpus_is_not_taken_for_questions():
    path = reference_path("qa/wiki18_sample.jsonl")
    assert open_corpus(path).digest == Corpus(path).digest


@pytest.mark.parametrize(
    ("found", "recall"),
    [
        (("Rock & Roll", "Rock and roll is a genre of popular music that evolved in the 1950s."), 1),
        (("rock &amp; roll", "a genre of popular music that evolved in the 1950s. It grew out of the blues"), 1),
        (("Rock & Roll", "The guitar is the lead instrument of the genre."), 0),  # another part of the article
        (("Jazz", "Rock and roll is a genre of popular music that evolved in the 1950s."), 0),
    ],
)
def test_a_supporting_passage_is_recognised_in_another_corpus(found, recall):
    gold = Passage("Rock & Roll", "Rock and roll is a genre of popular music that evolved in the 1950s.")
    assert support_recall([gold], [Passage(*found)]) == recall
    assert support_recall([gold._replace(text="")], [Passage(*found)]) == (found[0] != "Jazz")
