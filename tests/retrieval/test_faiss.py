"""Real faiss indexes over a tiny encoder, and the real E5 where the conventions matter."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import faiss
import numpy as np
import pytest
import torch
from filelock import FileLock
from transformers import AutoModel, AutoTokenizer

from ragen_tasks.data.questions.question import Question
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Corpus, Passage, RetrieverSettings, build, dense, local, open_local
from ragen_tasks.retrieval.encoder import Encoder
from ragen_tasks.retrieval.store import Manifest
from ragen_tasks.spec import load_spec
from support import write_rows
from support.search import made_up_passages, tiny_encoder, write_corpus
from verl_ext.cli import main

E5 = "intfloat/e5-small-v2"
PASSAGES = made_up_passages(2100)
QUERIES = [" ".join(passage.text.split()[:5]) for passage in PASSAGES[::42]]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A corpus, its encoder and flat index, and the true ranking of QUERIES."""
    folder = tmp_path_factory.mktemp("built")
    corpus, encoder = write_corpus(folder / "corpus.jsonl", PASSAGES), tiny_encoder(folder / "tiny-e5")
    assert main(["index", str(corpus), "--encoder", encoder]) == 0
    vectors = Encoder(encoder).passages(PASSAGES)
    scores = Encoder(encoder).queries(QUERIES) @ vectors.T
    best = np.argsort(-scores, axis=1)[:, :5]
    return SimpleNamespace(
        corpus=corpus, encoder=encoder, index=folder / "corpus.index", vectors=vectors, scores=scores, best=best
    )


@pytest.fixture
def index(built, tmp_path):
    return shutil.copytree(built.index, tmp_path / "index")


def opened(corpus, **settings):
    return open_local(Corpus(corpus), RetrieverSettings(retriever="faiss", **settings))


def recall(retriever, built):
    found = retriever.rank(QUERIES, 5)
    return np.mean([len({hit.row for hit in hits} & {*best}) / 5 for hits, best in zip(found, built.best, strict=True)])


def bare_index(path, vectors, recipe="Flat"):
    """As Search-R1 builds one."""
    index = faiss.index_factory(vectors.shape[1], recipe, faiss.METRIC_INNER_PRODUCT)
    index.train(vectors)
    index.add(vectors)
    faiss.write_index(index, str(path))
    return path


def test_e5_gets_its_prefixes_and_mean_pooling_whatever_the_batch(tmp_path):
    passages = [Passage("Danube", "It flows through Vienna and Budapest. " * 60), Passage("Bees", "They make honey.")]
    tokenizer, model = AutoTokenizer.from_pretrained(E5), AutoModel.from_pretrained(E5)

    def by_the_model_card(text):
        with torch.no_grad():
            mean = model(**tokenizer(text, truncation=True, max_length=256, return_tensors="pt"))[0][0].mean(dim=0)
        return (mean / mean.norm()).numpy()

    retriever = opened(write_corpus(tmp_path / "c", passages))
    queries = ["Which insects produce something sweet?", "river in the Austrian capital"]
    for query, hits, order in zip(queries, retriever.rank(queries, 3), ([1, 0], [0, 1]), strict=True):
        texts = [f'passage: "{passages[row].title}"\n{passages[row].text}' for row in order]
        wanted = [by_the_model_card(f"query: {query}") @ by_the_model_card(text) for text in texts]
        assert [hit.row for hit in hits] == order
        assert [hit.score for hit in hits] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cpu:0"], ids=["faiss", "torch"])
def test_a_flat_index_is_exact(built, device):
    with patch.object(dense, "BLOCK_ROWS", 419):  # the last block has fewer rows than are asked for
        found = opened(built.corpus, index=built.index, device=device).rank(QUERIES, 5)
    assert [[hit.row for hit in hits] for hits in found] == built.best.tolist()
    assert np.allclose([[hit.score for hit in hits] for hits in found], -np.sort(-built.scores)[:, :5], atol=1e-5)


@pytest.mark.parametrize(("kind", "setting"), [("hnsw", "ef_search"), ("ivfpq", "nprobe")])
def test_another_kind_reuses_the_vectors_and_its_setting_buys_recall(built, index, kind, setting):
    with patch.object(Encoder, "passages", autospec=True, side_effect=Encoder.passages) as encode:
        assert main(["index", str(built.corpus), "--out", str(index), "--kind", kind]) == 0
    assert not encode.called
    narrow, wide = (opened(built.corpus, index=index, **{setting: value}) for value in (1, 256))
    assert recall(narrow, built) < 0.8 and recall(wide, built) > 0.95
    assert wide.describe()["retriever"] == {"name": "faiss", "index": kind, "encoder": built.encoder, setting: 256}
    for scores, hits in zip(built.scores, narrow.rank(QUERIES, 100), strict=True):  # more than it can find
        assert [hit.score for hit in hits] == pytest.approx([scores[hit.row] for hit in hits], abs=1e-5)
        assert min(hit.row for hit in hits) >= 0


def test_encoding_resumes_after_a_kill(built, tmp_path):
    arguments = ["index", str(built.corpus), "--out", str(tmp_path), "--encoder", built.encoder]
    die_at_first_block = (  # the manifest, which is written before it, is a small file
        "import os; os.fsync = lambda file: os.fstat(file).st_size > 10**4 and os.kill(os.getpid(), 9); "
        "from verl_ext.cli import main; main()"
    )
    assert subprocess.run([sys.executable, "-c", die_at_first_block, *arguments]).returncode == -signal.SIGKILL
    with (tmp_path / "vectors.f32").open("ab") as file:
        file.write(built.vectors[1024:1030].tobytes()[:-7])  # a torn block
    with pytest.raises(InputError, match="unfinished"):
        opened(built.corpus, index=tmp_path)

    with patch.object(Encoder, "passages", autospec=True, side_effect=Encoder.passages) as encode:
        assert main(arguments) == 0
    assert [len(call.args[1]) for call in encode.call_args_list] == [1024, 52]
    assert np.allclose(Manifest.read(tmp_path).vectors(tmp_path), built.vectors, atol=1e-5)


@pytest.mark.parametrize("kind", ["hnsw", "ivfpq"])
def test_adding_resumes_from_its_checkpoint(built, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(build, "ADD_ROWS", 1000)
    monkeypatch.setattr(build, "CHECKPOINT_SECONDS", 0)
    write, path = faiss.write_index, tmp_path / "structure.faiss"

    def die_in_the_second_writing(index, writer):
        if index.ntotal > 1000:
            raise KeyboardInterrupt
        write(index, writer)

    with patch("faiss.write_index", die_in_the_second_writing), pytest.raises(KeyboardInterrupt):
        build.build_structure(built.vectors, kind, path)
    assert faiss.read_index(str(path)).ntotal == 1000
    with patch("faiss.index_factory", side_effect=AssertionError):
        build.build_structure(built.vectors, kind, path)
    index = faiss.read_index(str(path))
    assert index.ntotal == 2100
    assert np.mean(index.search(built.vectors, 1)[1][:, 0] == np.arange(2100)) > 0.95


def test_another_corpus_is_an_error_and_a_moved_one_is_not(built, index, tmp_path, capsys):
    assert recall(opened(shutil.copy(built.corpus, tmp_path / "moved"), index=index), built) == 1
    swapped = write_corpus(tmp_path / "swapped", [PASSAGES[0], PASSAGES[2], PASSAGES[1], *PASSAGES[3:]])
    with pytest.raises(InputError, match="built from other passages"):
        opened(swapped, index=index)
    assert main(["index", str(swapped), "--out", str(index)]) == 2
    assert "built from other passages" in capsys.readouterr().err


@pytest.mark.parametrize("other", [{"seed": 1}, {"dimension": 32}])
def test_another_encoder_is_an_error_and_a_moved_one_is_not(built, index, tmp_path, other):
    moved = str(shutil.copytree(built.encoder, tmp_path / "e5"))
    assert recall(opened(built.corpus, index=index, encoder=moved), built) == 1
    encoder = tiny_encoder(tmp_path / "other-e5", **other)
    with pytest.raises(InputError, match=r"built with the encoder .*tiny-e5"):
        opened(built.corpus, index=index, encoder=encoder)
    assert main(["index", str(built.corpus), "--out", str(index), "--encoder", encoder]) == 2
    with pytest.raises(InputError, match="Set `encoder`"):
        opened(built.corpus, index=bare_index(tmp_path / "e5_Flat.index", built.vectors), encoder=encoder)


@pytest.mark.parametrize("recipe", ["Flat", "HNSW64", "IVF8,SQ8"])
def test_search_r1s_index_files_open_but_only_with_their_own_corpus(built, tmp_path, recipe):
    settings = {"index": bare_index(tmp_path / "e5.index", built.vectors, recipe), "encoder": built.encoder}
    assert recall(opened(built.corpus, **settings), built) > 0.95
    with pytest.raises(InputError, match="line by line"):
        opened(write_corpus(tmp_path / "rotated", PASSAGES[1:] + PASSAGES[:1]), **settings)
    with pytest.raises(InputError, match=r"2,100 vectors, but .*short has 2,099"):
        opened(write_corpus(tmp_path / "short", PASSAGES[1:]), **settings)


def test_an_index_file_over_titles_without_quotes_opens_too(built, tmp_path):
    texts = [f"{title}\n{text}" for title, text in PASSAGES[:20]]
    index = bare_index(tmp_path / "e5.index", Encoder(built.encoder).passages([Passage("", text) for text in texts]))
    corpus = write_rows(tmp_path / "c", [{"contents": text} for text in texts])
    assert opened(corpus, index=index, encoder=built.encoder).search([texts[4]], 1) == [[PASSAGES[4]]]


def test_an_index_is_built_from_the_vectors_of_a_flat_file(built, tmp_path, capsys):
    def index(source, corpus=built.corpus):
        options = ["--vectors", str(source), "--encoder", built.encoder, "--kind", "ivfpq"]
        return main(["index", str(corpus), "--out", str(tmp_path / "index"), *options])

    flat = bare_index(tmp_path / "e5_Flat.index", built.vectors)
    assert index(flat, write_corpus(tmp_path / "reversed", PASSAGES[::-1])) == 2
    assert index(bare_index(tmp_path / "rounded.index", built.vectors, "SQ8")) == 2
    errors = capsys.readouterr().err
    assert "line by line" in errors and "not a flat index" in errors
    with patch.object(Encoder, "passages", autospec=True, side_effect=Encoder.passages) as encode:
        assert index(flat) == 0
    assert sum(len(call.args[1]) for call in encode.call_args_list) < 10
    flat.unlink()
    assert recall(opened(built.corpus, index=tmp_path / "index"), built) > 0.95


@pytest.mark.parametrize("part", [slice(100_000), slice(100_000, None)], ids=["part_aa", "part_ab"])
def test_one_part_of_an_index_file_is_refused(built, tmp_path, part):
    (tmp_path / "part").write_bytes(bare_index(tmp_path / "whole", built.vectors).read_bytes()[part])
    with pytest.raises(InputError, match=r"cat part_\*"):
        opened(built.corpus, index=tmp_path / "part", encoder=built.encoder)


def test_a_small_corpus_is_encoded_on_first_use_and_only_then(built, tmp_path):
    passages = made_up_passages(40, seed=1) * 2
    opened(write_corpus(tmp_path / "first", passages), encoder=built.encoder)
    with patch.object(Encoder, "passages", autospec=True, side_effect=Encoder.passages) as encode:
        retriever = opened(write_corpus(tmp_path / "copy", passages), encoder=built.encoder)
    assert not encode.called
    [hits] = retriever.rank([passages[7].text], 100)
    assert len(hits) == 80 and {hits[0].row, hits[1].row} == {7, 47}


def test_a_larger_corpus_is_sent_to_the_index_command(built, monkeypatch):
    monkeypatch.setattr(local, "MAX_UNENCODED_PASSAGES", 2099)
    with pytest.raises(InputError, match="verl-ext index"):
        opened(built.corpus, encoder=built.encoder)


def test_an_index_remembers_the_size_of_its_passages(built, tmp_path):
    (path := tmp_path / "notes.txt").write_text("The ferry sails at noon. " * 10)
    assert main(["index", str(path), "--passage-chars", "60", "--encoder", built.encoder]) == 0
    env = {"corpus": path, "index": tmp_path / "notes.index", "retriever": "faiss"}
    task = load_spec("agentic_rag_mini", {"env": env}).open()
    assert (
        asyncio.run(task.search_for(Question("q", "When?", ["noon"]))("ferry"))[0].text
        == "The ferry sails at noon. The ferry sails at noon."
    )


def test_folders_that_are_no_index_of_ours(built, index, tmp_path, capsys):
    with pytest.raises(InputError, match="Lucene"):
        opened(built.corpus, index=tmp_path)
    assert main(["index", str(built.corpus), "--out", str(tmp_path), "--encoder", built.encoder]) == 2
    with FileLock(index / "build.lock"):
        assert main(["index", str(built.corpus), "--out", str(index)]) == 2
    errors = capsys.readouterr().err
    assert "holds other files" in errors and "Another process" in errors
    (index / "index.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(InputError, match="has format 3"):
        opened(built.corpus, index=index)


def test_encoders_and_devices_that_cannot_serve(built, tmp_path):
    folder = shutil.copytree(built.encoder, tmp_path / "bge")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": False}))
    with pytest.raises(InputError, match="mean pooling"):
        Encoder(str(folder))
    with pytest.raises(InputError, match="Cannot load the encoder"):
        Encoder(str(folder / "1_Pooling"))
    with pytest.raises(InputError, match="device 'gpu'"):
        Encoder(built.encoder, "gpu")


def test_a_marker_in_a_text_is_not_the_encoders_own(built):
    assert np.array_equal(*Encoder(built.encoder).queries(["w1 [SEP] w2", "w1 [ABC] w2"]))


def test_an_encoder_gets_its_own_prefixes_and_an_index_keeps_those_that_built_it(built, tmp_path):
    other = shutil.copytree(built.encoder, tmp_path / "other")
    assert (Encoder(built.encoder).prefixes, Encoder(str(other)).prefixes) == (("query: ", "passage: "), ("", ""))
    assert recall(opened(built.corpus, index=built.index, encoder=str(other)), built) == 1
    (other / "config_sentence_transformers.json").write_text('{"prompts": {"query": "Find: ", "document": ""}}')
    assert Encoder(str(other)).prefixes == ("Find: ", "")
