import gzip
import json
import os
import re
import tarfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ragen_tasks.data.cache import cached_folder
from ragen_tasks.data.passages import passage_of
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Corpus, Passage, RetrieverError
from ragen_tasks.retrieval.base import QueryCache
from support import reference_path, reference_rows, write_rows
from support.search import made_up_passages, write_corpus


@pytest.mark.parametrize(
    ("row", "passage"),
    [
        ({"contents": '"T"\nbody'}, ("T", "body")),
        ({"contents": "T\r\nbody"}, ("T", "body")),
        ({"title": "T", "text": "body"}, ("T", "body")),
        ({"Title ": "T", "contents": "body"}, ("T", "body")),
        ({"title": "T", "contents": '"T"\nbody'}, ("T", "body")),
        ({"title": "T", "contents": "one\ntwo"}, ("T", "one\ntwo")),
        ({"title": 1984, "contents": None, "text": "body"}, ("1984", "body")),
        ({"page_content": "body", "metadata": {"source": "T"}}, ("T", "body")),
        ({"lc": 1, "kwargs": {"page_content": "body", "metadata": {"title": "T"}}}, ("T", "body")),
        ({"wikipedia_title": "T", "text": ["one\n", "two"]}, ("T", "one two")),
        ({"Name": "T", "Body": "body"}, ("T", "body")),
        ({"name": "N", "text": "body"}, ("", "body")),  # as indexes of release 0.1.0 record it
        ({"title": "T", "text": ""}, ("T", "T")),
        ({"text": "one\ntwo \ud800"}, ("", "one\ntwo ?")),
    ],
)
def test_layouts_read_alike_from_the_file_and_from_its_server(tmp_path, row, passage):
    corpus = Corpus(write_rows(tmp_path / "c", [row]))
    assert list(corpus) == [passage]
    assert passage_of(corpus.document(0), "") == passage
    assert corpus.document(0)["contents"].split("\n")[0].strip('"\r') == passage[0]


@settings(max_examples=40)
@example(list("éabc"), "\r\n", "utf-8-sig", False)
@example(list("éabc"), "\r", "utf-8", True)
@given(
    st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r", "\n \n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_how_a_file_was_saved_changes_neither_passages_nor_digest(tmp_path_factory, texts, end, encoding, last_end):
    folder, rows = tmp_path_factory.mktemp("saved"), [{"text": text} for text in texts]
    lines = end.join(json.dumps(row, ensure_ascii=False) for row in rows) + end * last_end
    (folder / "saved").write_bytes(lines.encode(encoding))
    saved, clean = Corpus(folder / "saved"), Corpus(write_rows(folder / "clean", rows))
    assert [saved[row] for row in reversed(range(len(texts)))] == [("", text.strip()) for text in reversed(texts)]
    assert saved.digest == clean.digest


def test_the_digest_covers_order_titles_and_texts(tmp_path):
    versions = [[("a", "b"), ("c", "d")], [("c", "d"), ("a", "b")], [("a", "b"), ("x", "d")], [("a", "b"), ("", "cd")]]
    assert len({Corpus(write_corpus(tmp_path / str(i), rows)).digest for i, rows in enumerate(versions)}) == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"words": "b"}', "line 3 has no passage"),
        (b'{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
        (b'[["a"]]', "line 1, entry 1 holds a list"),
        (b"[" * 100_000, "line 1, entry 1 is not valid JSON"),
        (b'{"text": "a"}\n{' + b"x" * 16_000_001, "line 2 has over 16,000,000 characters"),
        (gzip.compress(tarfile.TarInfo("wiki").tobuf()), "gzip -d"),
        (b'{"text": "a"}\n{"text": ""}\n{"text": null}', "2 of 3 cannot be used"),
        (b"", "holds no passages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "mine.jsonl").write_bytes(content)
    for _ in range(2):  # a failed reading leaves nothing in the cache
        with pytest.raises(InputError, match=f"mine.jsonl.*{re.escape(message)}"):
            Corpus(tmp_path / "mine.jsonl")


def test_wiki_18_opens_as_the_tar_archive_that_it_is_published_as(tmp_path):
    passages, path = made_up_passages(30), tmp_path / "wiki-18.jsonl"
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(write_corpus(tmp_path / "plain", passages), "data00/wiki_dump.jsonl")
    assert list(Corpus(path)) == passages
    os.truncate(path, 2000)
    with pytest.raises(InputError, match="not a whole one"):
        Corpus(path)


def test_search_r1s_own_rows_come_back_as_they_are():
    corpus = Corpus(reference_path("qa/wiki18_sample.jsonl"))
    assert [corpus.document(row) for row in range(len(corpus))] == reference_rows("qa/wiki18_sample.jsonl")
    assert corpus[0].title == "Evan Morris"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_passages_are_not_held_in_memory(tmp_path, monkeypatch, pack):
    path = write_corpus(tmp_path / "c", [Passage("T", f"{row} " + "x" * 10_000) for row in range(1000)])
    size = path.stat().st_size
    path.write_bytes(pack(path.read_bytes()))
    tracemalloc.start()
    try:
        assert Corpus(path)[999].text.startswith("999 ")
        assert tracemalloc.get_traced_memory()[1] < size / 5
    finally:
        tracemalloc.stop()


def test_an_edited_file_is_never_read_by_its_old_offsets(tmp_path):
    before = Corpus(write_corpus(tmp_path / "c", [("A", "short"), ("B", "text")]))
    after = Corpus(write_corpus(tmp_path / "c", [("A", "a good deal longer"), ("B", "text")]))
    assert after[1] == ("B", "text")
    with pytest.raises(RetrieverError, match="changed while"):
        before[1]


def test_one_of_many_fills_a_cached_folder():
    filled = []

    def fill(folder):
        filled.append(folder)
        (folder / "file").write_text("x" * 10**6)

    with ThreadPoolExecutor(8) as pool:
        sizes = set(pool.map(lambda _: (cached_folder("test", "key", fill) / "file").stat().st_size, range(8)))
    assert (len(filled), sizes) == (1, {10**6})


@given(st.lists(st.tuples(st.text("abcde", max_size=8), st.integers(1, 2)), max_size=6), st.sampled_from([2, 100]))
def test_the_query_cache_changes_no_answer_and_asks_nothing_twice(calls, size):
    asked = []

    def search(queries, top_k):
        asked.extend((query, top_k) for query in queries)
        return [query * top_k for query in queries]

    cache = QueryCache(search, size)
    for queries, top_k in calls:
        assert cache(list(queries), top_k) == [query * top_k for query in queries]
    assert size == 2 or len(asked) == len(set(asked))
