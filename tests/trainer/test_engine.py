"""verl's own FSDP2 engines with ours on top, on one rank and without Ray."""

import os
import subprocess
import sys

import pytest

from support import ROOT, read_rows
from support.verl_runs import PYTHONPATH


@pytest.fixture(scope="module")
def errors(tiny_agent, tmp_path_factory):
    # In a process of its own, because verl settles its platform at import.
    folder = tmp_path_factory.mktemp("engine")
    env = {
        "VERL_USE_EXTERNAL_MODULES": "verl_ext.trainer.plugin",
        "VERL_PLATFORM": "cpu",
        "VERL_ENGINE_VENDOR": "verl_ext",
        "DIST_INIT_METHOD": (folder / "rendezvous").as_uri(),
        "RANK": "0",
        "WORLD_SIZE": "1",
        "PYTHONPATH": PYTHONPATH,
    }
    command = [ROOT / "scripts/local-ray", sys.executable, "-m", "support.engine_errors", tiny_agent]
    subprocess.run(command, cwd=folder, env={**os.environ, **env}, check=True)
    return read_rows(folder / "errors.jsonl")[0]


@pytest.mark.parametrize("layout", ["padded", "padding-free"])
@pytest.mark.parametrize("role", ["actor", "reference", "critic"])
def test_each_role_equals_separate_passes(errors, role, layout):
    assert errors[f"{role} {layout}"] < 1e-4
