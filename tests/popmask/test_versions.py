"""The families' tests again, under the versions of transformers that scripts/other-transformers installs."""

import os
import subprocess
import sys

import pytest

from support import BIN, ROOT


@pytest.mark.parametrize("version", ["5.9.0", "5.27.1"])
def test_every_family_is_exact_under_another_transformers(version):
    folder = BIN.parent / "transformers" / version
    if not folder.exists():
        pytest.skip("run scripts/other-transformers first")
    run = f"import pytest, sys, transformers; assert transformers.__version__ == '{version}'; sys.exit(pytest.main())"
    command = [
        sys.executable,
        "-c",
        run,
        "-q",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "tests/popmask/test_families.py",
    ]
    result = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "PYTHONPATH": str(folder)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
