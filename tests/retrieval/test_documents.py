import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.envs.qa.questions import open_corpus
from ragen_tasks.envs.qa.results import search_result
from ragen_tasks.envs.qa.settings import RagEnv
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Passage, documents, local
from ragen_tasks.retrieval.documents import TEXT_CHARS, TITLE_CHARS, pieces
from ragen_tasks.spec import load_spec

FILES = {
    "Lake_Orm.txt": "Lake Orm is 40 m deep.\nIt freezes in May.\n\n# No heading in plain text\n",
    "towns/Vell.MD": "Intro.\n# Vell\nA town.\n## C#\n## Mayor ##\nAda Ré leads it.\n```sh\n# a comment\n```\n",
}
PASSAGES = [
    Passage("Lake Orm", "Lake Orm is 40 m deep. It freezes in May. # No heading in plain text"),
    Passage("Vell", "Intro."),
    Passage("Vell", "A town."),
    Passage("Vell: C#", "C#"),
    Passage("Vell: Mayor", "Ada Ré leads it. ```sh # a comment ```"),
]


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
    assert corpus.digest == "4a34bde804a28481"  # indexes record it, so no release may change it


def test_other_files_are_named_and_hidden_ones_and_loops_are_not_read(tmp_path, caplog):
    for name in ("scan.pdf", ".DS_Store", "._Vell.md", ".git/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\xff")
    (save(tmp_path) / "towns/back").symlink_to(tmp_path)
    assert list(open_corpus(tmp_path)) == PASSAGES
    assert "1 files" in caplog.text and "scan.pdf" in caplog.text


def test_a_change_to_the_folder_is_seen(tmp_path):
    open_corpus(save(tmp_path))
    (tmp_path / "Lake_Orm.txt").write_text("It is dry.")
    assert open_corpus(tmp_path)[0] == Passage("Lake Orm", "It is dry.")
    (tmp_path / "Lake_Orm.txt").unlink()
    assert list(open_corpus(tmp_path)) == PASSAGES[1:]


@pytest.mark.parametrize(
    ("encoding", "said"),
    [("cp1252", "Vell.MD, line 6 is not UTF-8"), ("utf-16", "line 1 is not UTF-8"), ("utf-16-le", "binary or UTF-16")],
)
def test_another_encoding_is_named(tmp_path, encoding, said):
    with pytest.raises(InputError, match=said):
        open_corpus(save(tmp_path, encoding=encoding))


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
    task.step([episode], ["<search>mayor of Vell</search>"])
    assert episode.messages()[-1]["content"].startswith("[1] Vell: Mayor: Ada Ré leads it.")
