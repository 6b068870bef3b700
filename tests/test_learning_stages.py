"""The runner of benchmarks/learning keeps a result only as long as it describes the files that it was made from."""

import importlib
import json
from dataclasses import dataclass

import pytest

from support import ROOT, read_rows


@pytest.fixture
def stages(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/learning")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("stages")


def test_a_stage_runs_again_only_when_its_input_is_another(stages, tmp_path):
    ran = []

    @dataclass(frozen=True)
    class Write(stages.Stage):
        product = property(lambda self: self.folder / "file")

        def command(self):
            return [self.name]

        def run(self):
            ran.append(self.name)
            self.product.write_text(str(len(ran)))
            return {}

    model = Write("model")
    first, second = Write("first", needs=(model,)), Write("second", needs=(model,))
    runner = stages.Runner(tmp_path / "results")
    runner.finish(first)
    model.product.unlink()
    runner.finish(first)
    assert ran == ["model", "first"]
    runner.finish(second)
    assert ran[2:] == ["model", "second"] and runner.result(first) is None


def test_xquad_is_split_by_article_and_all_articles_are_searched(stages, tmp_path, monkeypatch):
    def paragraph(title, number):
        asked = {"id": f"{title} {number}", "question": "Who?", "answers": [{"text": "Ada"}]}
        return {"context": "Ada did.", "qas": [asked]}

    articles = [{"title": f"T{n}", "paragraphs": [paragraph(f"T{n}", 0), paragraph(f"T{n}", 1)]} for n in range(20)]
    (tmp_path / "xquad.en.json").write_text(json.dumps({"data": articles}))
    monkeypatch.setenv("QA_DATA", str(tmp_path))
    stages.Runner(tmp_path / "results").finish(splits := importlib.import_module("xquad").SPLITS)
    rows = [read_rows(splits.product / f"{name}.jsonl") for name in ("test", "dev", "rl")]
    titles = [{row["id"].split()[0] for row in own} for own in rows]
    assert list(map(len, titles)) == [13, 4, 3]
    assert set.union(*titles) == {row["title"] for row in read_rows(splits.product / "corpus.jsonl")}
