"""One table, saved in every way, as questions and as a corpus."""

import csv
import datetime
import gzip
import io
import json
import re
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ragen_tasks import load_task
from ragen_tasks.data import tables
from ragen_tasks.data import text as files
from ragen_tasks.data.findings import Findings
from ragen_tasks.data.questions.columns import ColumnSettings
from ragen_tasks.data.questions.reading import read_question_file, read_questions
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.corpus import open_corpus
from support import reference_path, write_rows

PAIRS = [("Who runs the café?", "Zoë"), ('Who wrote "Tides, and more"?', "Åse Lunde")]


def delimited(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), packed := io.BytesIO())
    return packed.getvalue()


def workbook(rows, other_sheet=("Notes",)):
    with xlsxwriter.Workbook(packed := io.BytesIO(), {"default_date_format": "d.m.yy"}) as book:
        sheet = book.add_worksheet()
        for number, cells in enumerate([["A title"], [], rows[0], *(row.values() for row in rows)]):
            sheet.write_row(number + 1, 1, cells)
        book.add_worksheet().write_row(0, 0, other_sheet)
    return packed.getvalue()


def dumps(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


TEXTS = {
    "lines": lambda rows: "\n".join(map(dumps, rows)),
    "array": dumps,
    "indented objects": lambda rows: "\n".join(dumps(row, indent=2) for row in rows),
    "wrapped": lambda rows: dumps({"by": [{"name": "Ada"}], "any_name": rows, "score": float("nan")}, indent=1),
    "by id": lambda rows: dumps({f"r{number}": row for number, row in enumerate(rows)}),
    "by column": lambda rows: dumps({name: [row[name] for row in rows] for name in rows[0]}),
    "pandas": lambda rows: dumps({name: dict(enumerate(row[name] for row in rows)) for name in rows[0]}),
    "csv": lambda rows: delimited(rows, ","),
    "tsv": lambda rows: delimited(rows, "\t"),
}
WAYS = {"parquet": parquet, "workbook": workbook} | {
    f"{name} {encoding}": lambda rows, spell=spell, encoding=encoding: spell(rows).encode(encoding)
    for name, spell in TEXTS.items()
    for encoding in ("utf-8", "utf-16", "cp1252")
}


@pytest.mark.parametrize("way", WAYS)
def test_questions_and_corpora_are_read_alike(tmp_path, caplog, way):
    for pack in (bytes, gzip.compress):
        (tmp_path / "q").write_bytes(pack(WAYS[way]([{"Question": q, "Answer": a} for q, a in PAIRS])))
        (tmp_path / "c").write_bytes(pack(WAYS[way]([{"Title": q, "Text": a} for q, a in PAIRS])))
        with files.named_encoding("cp1252"):  # which the other files do not heed
            assert [(q["question"], *q["answers"]) for q in read_questions(tmp_path / "q")] == PAIRS
            assert list(open_corpus(tmp_path / "c")) == PAIRS
        for read, name in ((read_questions, "q"), (open_corpus, "c")) if way.endswith("1252") else ():
            with pytest.raises(InputError, match=r"line \d+ is not UTF-8 text.*`encoding`.*cp1252"):
                read(tmp_path / name)
    assert not caplog.messages


@settings(max_examples=60)
@example("\x80", "utf-8")
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")), st.sampled_from(["utf-8", "utf-16", "utf-32"]))
def test_unicode_is_never_misread_whatever_is_named(tmp_path_factory, text, encoding):
    path, text = tmp_path_factory.getbasetemp() / "text", f"[{{'{text}': null}}]"
    path.write_bytes(text.encode(encoding))
    with files.named_encoding("cp1250"), files.open_text(path) as file:
        assert file.read() == text


def test_no_code_page_is_guessed_and_the_tasks_key_names_it(tmp_path):
    (tmp_path / "q").write_bytes(("question,answer\n" + "Who?,Ada\n" * 9000 + "Who else?,Dvořák\n").encode("cp1250"))
    env = {"questions": tmp_path / "q", "mode": "no_retrieval"}
    with pytest.raises(InputError, match="line 9002 is not UTF-8"):
        load_task("agentic_rag_mini", env=env).instances("validation")
    assert load_task("agentic_rag_mini", env=env, encoding="cp1250").instances("validation")[-1]["answers"] == [
        "Dvořák"
    ]
    with pytest.raises(InputError, match="there is no encoding 'czech'"):
        load_task("agentic_rag_mini", encoding="czech")


def test_tsv_files_with_no_header_or_no_quoting(tmp_path):
    (tmp_path / "c").write_text('0\t"Tides" is a book.\n1\t"Ebb is not closed.\n2\tFlow.\n')
    assert [text for _, text in open_corpus(tmp_path / "c")] == ['"Tides" is a book.', '"Ebb is not closed.', "Flow."]
    (tmp_path / "q").write_text("who\t['Ada', 'Bo']\nwhen\t['1843']\n")
    assert [q["answers"] for q in read_questions(tmp_path / "q")] == [["Ada", "Bo"], ["1843"]]


def test_a_workbooks_values_and_what_they_have_lost(tmp_path):
    values = [1990, 1.1 * 3, True, 0.25, datetime.date(2024, 1, 2)]
    rows = [{"id": number, "question": "Q?", "answer": value} for number, value in enumerate(values, start=7)]
    (tmp_path / "q").write_bytes(workbook(rows, other_sheet=["question", "answer"]))
    with pytest.raises(InputError, match="in 1 of 5 rows, the answer is a fraction"):
        read_questions(tmp_path / "q")
    assert {q["id"]: q["answers"] for q in read_questions(tmp_path / "q", ColumnSettings(answer_column="answer"))} == {
        "7": ["1990"],
        "8": ["3.3"],
        "9": ["yes", "true"],
        "10": ["0.25"],
        "11": ["2024-01-02", "2 January 2024", "January 2, 2024"],
    }


def test_only_a_workbook_can_have_lost_a_percentage(tmp_path):
    path = write_rows(tmp_path / "from excel, sheet 1.jsonl", [{"question": "Q?", "answer": 0.25}])
    assert read_questions(path)[0]["answers"] == ["0.25"]


def test_two_sheets_of_questions_are_refused(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "q") as book:
        for sheet in map(book.add_worksheet, ("train", "test")):
            sheet.write_column(0, 0, ["question", "Q?"])
            sheet.write_column(0, 1, ["answer", "a"])
    with pytest.raises(InputError, match=r"the sheets \['train', 'test'\] all hold rows"):
        read_questions(tmp_path / "q")


@pytest.mark.parametrize(
    ("row", "question", "answers"),
    [
        ({"question": "Q?", "answer": "So 400*3=<<400*3=1200>>1,200.\n#### 1,200"}, "Q?", ["1,200", "1200"]),
        ({"problem": "Q?", "answer": r"Half, so $\boxed{\frac{1}{2}}$."}, "Q?", [r"\frac{1}{2}"]),
        ({"question": "Q?", "answers": "[1990, 1991]"}, "Q?", ["1990", "1991"]),
        ({"instruction": "Answer.", "input": "Q?", "output": "a"}, "Answer.\n\nQ?", ["a"]),
        ({"instruction": "Q?", "input": "", "output": "a"}, "Q?", ["a"]),
    ],
)
def test_a_well_known_layout_needs_no_setting(tmp_path, row, question, answers):
    [read] = read_questions(write_rows(tmp_path / "q", [row]))
    assert (read["question"], read["answers"]) == (question, answers)


@pytest.mark.parametrize(
    ("row", "warning", "setting", "answers"),
    [
        ({"answer": "a,b"}, "answer_separator to ','", {"answer_separator": ","}, ["a", "b"]),
        ({"answer": "[1,2]"}, "may be a list", {"answer_separator": ","}, ["1", "2"]),
        ({"answer": "a|b"}, "set it to false", {"answer_separator": False}, ["a|b"]),
        ({"answer": "a; b"}, "answer_separator to ';'", {"answer_separator": ";"}, ["a", "b"]),
        ({"answer": "a\nb"}, r"answer_separator to '\n'", {"answer_separator": r"\n"}, ["a", "b"]),
        (
            {"answer": "a", "Answer 2": "b"},
            "'answer 2' looks like",
            {"answer_column": ["answer", "Answer 2"]},
            ["a", "b"],
        ),
        ({"answer": "a", "ground_truth": "b"}, "env.answer_column", {"answer_column": "ground_truth"}, ["b"]),
        (
            {"reward_model": {"ground_truth": "a"}, "extra_info": {"answer": ["b"]}},
            "'extra_info.answer' looks like",
            {"answer_column": "extra_info.answer"},
            ["b"],
        ),
        (
            {"question": None, "prompt": "Do.", "input": "Q?", "output": "a"},
            "'input' not be shown",
            {"question_column": "input"},
            ["a"],
        ),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_setting_that_settles_it(
    tmp_path, caplog, row, warning, setting, answers
):
    path = write_rows(tmp_path / "q", [{"question": "Q?", **row}])
    [question] = read_questions(path, ColumnSettings(**setting))
    assert (question["question"], question["answers"], caplog.messages) == ("Q?", answers, [])
    with pytest.raises(InputError, match=re.escape(warning)):
        read_questions(path)


def test_an_index_column_is_no_answer_and_options_must_be_shown(tmp_path):
    (tmp_path / "q").write_text("Unnamed: 0,question,A,B,answer\n0,Which?,Oslo,Orsa,B\n")
    with pytest.raises(InputError, match="looks like options"):
        read_questions(tmp_path / "q")
    keys = {
        "env": {"questions": tmp_path / "q", "mode": "no_retrieval"},
        "prompt_template": "{{ default }} {{ row.b }}",
    }
    assert load_task("agentic_rag_mini", **keys).instances("validation")[0]["answers"] == ["B"]


def test_a_named_column_must_exist(tmp_path):
    path = write_rows(tmp_path / "q", [{"question": "Q?", "answer": "a"}])
    for setting in ({"question_column": "nope"}, {"answer_column": "nope"}, {"answer_column": ["answer", "nope"]}):
        with pytest.raises(InputError, match=f"'nope'.*env.{next(iter(setting))}"):
            read_questions(path, ColumnSettings(**setting))


@pytest.mark.parametrize("name", ["bamboogle.parquet", "musique_dev_40.jsonl", "hotpotqa_train_100.json"])
def test_sound_public_files_give_no_warning(caplog, name):
    assert read_question_file(reference_path(f"qa/{name}")).skipped == 0 and not caplog.messages


def test_several_faults_are_listed_at_once(tmp_path):
    (tmp_path / "q").write_text("question,answer\n" + "Q?,a\n" * 50 + "Q?,#N/A\n" + "Well, who?,a\n" * 2)
    with pytest.raises(InputError, match=r"line 53 has more.*\n.*line 54 has more.*\n.*line 52 has no answer: its"):
        read_questions(tmp_path / "q")


def test_squad_2_is_its_own_corpus_without_its_unanswerable_questions(tmp_path):
    answerable = {"id": "a", "question": "Where?", "answers": [{"text": "Orsa", "answer_start": 3}]}
    impossible = {"id": "b", "question": "Why?", "answers": [], "is_impossible": True}
    article = {"title": "The_ferry", "paragraphs": [{"context": "To Orsa.", "qas": [answerable, impossible]}]}
    path = write_rows(tmp_path / "q", [{"version": "v2.0", "data": [article]}])
    [question], skipped = read_question_file(path)
    assert (question.supporting, skipped) == ([("The ferry", "To Orsa.")], 1)
    assert list(open_corpus(path)) == [("The ferry", "To Orsa.")]


def test_a_longer_text_that_would_not_be_searched_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\['body'\] has more text"):
        open_corpus(write_rows(tmp_path / "c", [{"text": "Short.", "body": "A good deal longer than that."}]))


@pytest.mark.parametrize("way", ["lines", "array", "wrapped", "csv"])
def test_large_files_stream(tmp_path, monkeypatch, way):
    for module in (tables, files):
        monkeypatch.setattr(module, "MAX_LINE_CHARS", 2**14)
    size = (tmp_path / "q").write_text(TEXTS[way]([{"question": "x" * 2000, "answer": "a"}] * 2000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in tables.read_rows(tmp_path / "q", ColumnSettings().schema_of_table(), Findings())) == 2000
        assert tracemalloc.get_traced_memory()[1] < size / 5
    finally:
        tracemalloc.stop()
