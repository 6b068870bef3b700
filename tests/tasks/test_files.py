import os
from pathlib import Path

import pytest

from ragen_tasks.data.text import read_jsonl
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Corpus
from ragen_tasks.utils.atomic import new_folder


def test_files_that_were_saved_with_a_mark_and_joined_read_as_one(tmp_path):
    parts = ['{"Text": "a}"}\r\n\r\n', "\r\n", '{"text": "b"}\r\n']
    (path := tmp_path / "joined.jsonl").write_bytes(b"".join(part.encode("utf-8-sig") for part in parts))
    assert list(read_jsonl(path)) == [(f"{path}, line 1", {"text": "a}"}), (f"{path}, line 4", {"text": "b"})]
    assert [passage.text for passage in Corpus(path)] == ["a}", "b"]


def test_keys_that_differ_only_in_case_lose_no_value(tmp_path):
    (path := tmp_path / "merged.jsonl").write_text('{"Q": "a", "q": null}\n{"Q": null, "q": "b"}\n{"Q": "c", "q": "c"}')
    assert [row for _, row in read_jsonl(path)] == [{"q": "a"}, {"q": "b"}, {"q": "c"}]
    path.write_text('{"Q": "a", "q": "b"}')
    with pytest.raises(InputError, match="line 1 has two values for 'q'"):
        list(read_jsonl(path))


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = tmp_path.stat()
    with new_folder(Path()) as draft:
        (draft / "weights").touch()
    assert os.path.samestat(before, tmp_path.stat()) and list(Path().iterdir()) == [Path("weights")]
    with pytest.raises(InputError, match="is in use"), new_folder(Path()):
        pass


@pytest.mark.parametrize("out", ["", "new"])
def test_a_failure_leaves_nothing_behind(tmp_path, out):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / out) as draft:
        (draft / "weights").touch()
        raise KeyboardInterrupt
    assert not any(tmp_path.iterdir())
