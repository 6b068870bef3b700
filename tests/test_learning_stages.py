"""The runner of benchmarks/learning keeps a result only as long as it describes the files that it was made from."""

import importlib
from dataclasses import dataclass

import pytest

from support import ROOT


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
