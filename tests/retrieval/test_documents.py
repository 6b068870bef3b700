import zipfile
from contextlib import nullcontext
from pathlib import PurePath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.data import documents
from ragen_tasks.data.cutting import TEXT_CHARS, TITLE_CHARS, Document, passages_of, pieces
from ragen_tasks.data.text import named_encoding
from ragen_tasks.envs.qa.results import search_result
from ragen_tasks.envs.qa.spec import RagEnv
from ragen_tasks.errors import InputError
from ragen_tasks.migrations.indexes import recorded_cutting
from ragen_tasks.retrieval import Passage, local
from ragen_tasks.retrieval.corpus import document_corpus, open_corpus
from ragen_tasks.retrieval.store import Manifest
from ragen_tasks.spec import load_spec

FILES = {
    "Lake_Orm.txt": "Lake Orm is 40 m deep.\nIt freezes in May.\n\n# No heading in plain text\n",
    "towns/Vell.MD": "Intro.\n# Vell\nA town.\n## C#\n## Mayor ##\nAda Ré leads it.\n```sh\n# a comment\n```\n",
}
FIRST_PASSAGES = [
    Passage("Lake Orm", "Lake Orm is 40 m deep. It freezes in May. # No heading in plain text"),
    Passage("Vell", "Intro."),
    Passage("Vell", "A town."),
    Passage("Vell: C#", "C#"),
    Passage("Vell: Mayor", "Ada Ré leads it. ```sh # a comment ```"),
]
PASSAGES = [Passage(title.replace("Vell", "towns/Vell"), text) for title, text in FIRST_PASSAGES]


def save(folder, change=str, encoding="utf-8"):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(change(text).encode(encoding))
    return folder


@pytest.mark.parametrize(
    "change",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n\n" + text.replace("\n", " \t\n\n").rstrip(),
    ],
)
def test_documents_as_people_save_them(tmp_path, change):
    corpus = open_corpus(save(tmp_path, change))
    assert list(corpus) == PASSAGES and corpus.document(1)["source"] == "towns/Vell.MD"
    assert list(first := document_corpus(tmp_path, recorded_cutting(None))) == FIRST_PASSAGES
    assert (first.digest, corpus.digest) == ("4a34bde804a28481", "eec0330dbad1de43")  # indexes record these


def test_other_files_are_named_and_hidden_ones_and_loops_are_not_read(tmp_path, caplog):
    for name in ("scan.png", "~$draft.docx", ".DS_Store", "._Vell.md", ".git/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\xff")
    (save(tmp_path) / "towns/back").symlink_to(tmp_path)
    assert list(open_corpus(tmp_path)) == PASSAGES
    assert "1 files" in caplog.text and "scan.png" in caplog.text


def test_a_change_to_the_folder_is_seen(tmp_path):
    open_corpus(save(tmp_path))
    (tmp_path / "Lake_Orm.txt").write_text("It is dry.")
    assert open_corpus(tmp_path)[0] == Passage("Lake Orm", "It is dry.")
    (tmp_path / "Lake_Orm.txt").unlink()
    assert list(open_corpus(tmp_path)) == PASSAGES[1:]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_by_its_mark_or_its_name(tmp_path, encoding):
    save(tmp_path, encoding=encoding)
    with named_encoding("cp1252"):
        assert list(open_corpus(tmp_path)) == PASSAGES
    with pytest.raises(InputError, match=r"Vell\.MD, line 6") if encoding == "cp1252" else nullcontext():
        assert list(open_corpus(tmp_path)) == PASSAGES


def test_unreadable_documents_are_refused_together_and_an_empty_page_is_counted(tmp_path, caplog):
    (save(tmp_path) / "moved.html").write_text("<script>go()</script>")
    corpus = open_corpus(tmp_path)
    assert list(corpus) == PASSAGES and corpus.describe()["skipped"] == 1 and "moved.html has no text" in caplog.text
    (tmp_path / "a.txt").write_bytes(b"text" + bytes(99))
    (tmp_path / "b.docx").write_text("Half a download")
    write_pdf(tmp_path / "scan.pdf", "")
    with pytest.raises(InputError, match=r"(?s)a\.txt is binary.*b\.docx cannot be read.*scan\.pdf has no text"):
        open_corpus(tmp_path)


def write_docx(path, paragraph, table):
    def spelt(text):
        return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"

    rows = "".join("<w:tr>" + "".join(f"<w:tc>{spelt(cell)}</w:tc>" for cell in row) + "</w:tr>" for row in table)
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    body = f'<w:document xmlns:w="{namespace}"><w:body>{spelt(paragraph)}<w:tbl>{rows}</w:tbl></w:body></w:document>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("word/document.xml", body)


def write_pdf(path, text):
    words = "-250".join(f"({word})" for word in text.split())  # as TeX sets them: gaps, and no spaces
    content = f"BT /F 10 Tf 50 700 Td [{words}] TJ ET"
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R/Resources{font}>>",
        f"<</Length {len(content)}>>\nstream\n{content}\nendstream",
    ]
    body = "".join(f"{number} 0 obj\n{value}\nendobj\n" for number, value in enumerate(objects, start=1))
    path.write_text(f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF\n")


def test_pdf_word_and_html(tmp_path):
    write_docx(tmp_path / "fares.docx", "Valid in May.", [("Line", "Price"), ("Orsa", "4")])
    write_pdf(tmp_path / "notice.PDF", "The pier is closed.")
    page = '<title>Tides</title><script>x()</script><body><h2>May</h2><p>See <a href="/t">low_tide</a> &amp; café.</p>'
    (tmp_path / "index.html").write_text(page)
    assert list(open_corpus(tmp_path)) == [
        ("fares", "Valid in May. Line: Orsa; Price: 4"),
        ("Tides: May", "See low_tide & café."),
        ("notice", "The pier is closed."),
    ]


def test_without_the_extra_no_document_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "find_spec", lambda name: None)
    write_pdf(save(tmp_path) / "notice.pdf", "The pier is closed.")
    with pytest.raises(InputError, match=r"notice\.pdf.*ragen-agent-eval\[documents\]"):
        open_corpus(tmp_path)


@pytest.mark.parametrize(
    ("path", "text", "title"),
    [
        ("hr/2024/leave.md", "Ten days.", "hr/2024/leave"),
        ("p17.md", '---\ntitle: "Annual leave"\n---\nTen days.', "p17: Annual leave"),
        ("annual-leave.md", "+++\ntitle = 'Annual leave'\n+++\nTen days.", "Annual leave"),
        ("hr/index.md", "# Leave\n## Sick\nOne day.\n## Annual\nTen days.", "hr: Leave: Annual"),
        ("a.md", "---\ntitle: In/out\n---\n# In/out\nTen days.\n# Rest\n***", "a: In/out"),
        ("a.md", f"# {'Long ' * 17}\n## Annual\nTen days.", "a: Annual"),
    ],
)
def test_a_passage_keeps_its_folder_and_title(path, text, title):
    assert list(passages_of(Document(PurePath(path), text, True), 400))[-1] == (title, "Ten days.")


def test_each_passage_of_a_table_has_its_header():
    table = "Line | Price\n:--|--:\n" + "".join(f"L{row} | {row}\n" for row in range(100))
    texts = [text for _, text in passages_of(Document(PurePath("a.md"), table, True), 100)]
    assert len(texts) > 10 and all(text.startswith("Line: L") for text in texts)
    assert " ".join(texts) == " ".join(f"Line: L{row}; Price: {row}" for row in range(100))


@pytest.mark.parametrize(
    ("text", "passage"),
    [
        ("Contents\nText, and more", ("c", "Contents Text, and more")),
        ("title\ttext\nT\tbody", ("T", "body")),
        ('{"title": "T", "text": "body"}', ("T", "body")),
    ],
)
def test_one_text_file_is_a_document_unless_it_holds_a_table(tmp_path, text, passage):
    (tmp_path / "c.txt").write_text(text)
    assert list(open_corpus(tmp_path / "c.txt")) == [passage]


def test_the_size_is_a_setting_unless_an_index_fixes_it(tmp_path):
    docs, index = save(tmp_path / "docs"), tmp_path / "index"
    small = open_corpus(docs, 50)
    assert len(small) > len(PASSAGES) and max(len(text) for _, text in small) <= 50
    index.mkdir()
    fields = {"encoder": "e", "dimension": 1, "corpus": "docs", "passages": 1, "corpus_digest": ""}
    Manifest(format_version=1, **fields).write(index)  # as release 0.1.0 wrote it
    assert list(open_corpus(docs, index=index)) == FIRST_PASSAGES
    Manifest(passage_chars=50, **fields).write(index)
    assert open_corpus(docs, index=index).digest == small.digest
    with pytest.raises(InputError, match="not built with `passage_chars` 60"):
        open_corpus(docs, 60, index)
    with pytest.raises(InputError, match="max_result_chars"):
        load_spec("agentic_rag_mini", {"env": {"questions": "q.jsonl", "corpus": docs, "passage_chars": 1000}})


def test_folders_with_nothing_or_too_much_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="holds no documents"):
        open_corpus(tmp_path)
    with pytest.raises(InputError, match="are empty"):
        open_corpus(save(tmp_path, lambda text: "\n"))
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 10)
    with pytest.raises(InputError, match=r"Lake_Orm\.txt is no plain file of at most"):
        open_corpus(save(tmp_path))
    monkeypatch.setattr(local, "MAX_UNINDEXED_BYTES", 100)
    with pytest.raises(InputError, match="verl-ext index"):
        local.check_size(tmp_path, RagEnv())


@given(st.lists(st.sampled_from(["word ", "End. ", "\n", "\n\n", "  ", "字。", "x" * 150, "long one " * 20])))
def test_pieces_are_short_and_lose_nothing(parts):
    found = list(pieces(text := "".join(parts)))
    assert all(0 < len(piece) <= TEXT_CHARS for piece in found)
    assert "".join("".join(found).split()) == "".join(text.split())


def test_a_piece_ends_with_a_paragraph_or_else_a_sentence():
    sentence = "Ten chars " * 9 + "the end. "
    assert [len(piece) for piece in pieces(f"{sentence * 2}\n\n{sentence * 5}")] == [197, 395, 98]


def test_the_longest_passages_reach_the_model_whole():
    env = RagEnv()
    assert (
        "…" not in search_result([Passage("t" * TITLE_CHARS, "x" * TEXT_CHARS)] * env.top_k, env.max_result_chars).text
    )


def test_the_agent_searches_a_folder(tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\nWho is the mayor of Vell?,Ada Ré\n", encoding="utf-8")
    env = {"questions": tmp_path / "q.csv", "corpus": save(tmp_path / "docs"), "top_k": 1}
    task = load_spec("agentic_rag_mini", {"env": env}).open()
    episode = task.start(task.instances("validation")[0], 0)
    episode.step("<search>mayor of Vell</search>")
    assert episode.messages()[-1]["content"].startswith("[1] towns/Vell: Mayor: Ada Ré leads it.")
