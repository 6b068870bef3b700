"""`make setup` under a Python that verl does not support. pip is a stand-in, so nothing is installed."""

import shutil
import subprocess

import pytest

from support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

SUPPORTED = """#!/bin/sh
[ "$1" = -m ] || exit 0
for folder; do :; done
[ "$3" = --clear ] && rm -r "$folder"
mkdir -p "$folder/bin" && cp "$0" "$folder/bin/python" && cp "$0" "$folder/bin/pip"
"""


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_an_unsupported_python_makes_no_environment_and_its_leftover_is_replaced(tmp_path):
    def make(python):
        command = ["make", "setup", f"VENV={tmp_path}/venv", f"PYTHON={python}"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    refused = make(program(tmp_path / "python3.13", "#!/bin/sh\nexit 1\n"))
    assert "needs Python 3.10 to 3.12" in refused.stderr and not (tmp_path / "venv").exists()

    for name in ("bin/python", "bin/pip", "pyvenv.cfg"):
        program(tmp_path / "venv" / name, "#!/bin/sh\nexit 1\n")
    assert make(program(tmp_path / "python3.12", SUPPORTED)).returncode == 0
    assert (tmp_path / "venv/bin/python").read_text() == SUPPORTED and not (tmp_path / "venv/pyvenv.cfg").exists()
