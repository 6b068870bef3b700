"""Rules for every source file that ships."""

import ast
import doctest
import importlib
import subprocess

import pytest

from support import ROOT

PACKAGES = ("ragen_tasks", "verl_ext", "hydra_plugins")
SOURCES = [path for package in PACKAGES for path in sorted((ROOT / package).rglob("*.py"))]


def places_where(matches):
    """`FILE:LINE` of each node of the source's syntax for which `matches(node)` is true."""
    places = []
    for path in SOURCES:
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        places += [f"{path.relative_to(ROOT)}:{node.lineno}" for node in nodes if matches(node)]
    return places


@pytest.mark.parametrize("path", [path for path in SOURCES if ">>> " in path.read_text()], ids=lambda path: path.stem)
def test_the_examples_in_docstrings_are_true(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    results = doctest.testmod(module)
    assert (results.failed, results.attempted > 0) == (0, True)


def test_nothing_imports_mock():
    def imports_mock(node):
        return isinstance(node, ast.Import | ast.ImportFrom) and "mock" in ast.unparse(node)

    assert places_where(imports_mock) == []


def test_nothing_patches_torchs_tensor():
    def is_tensor_class(node):
        return ast.unparse(node) in ("torch.Tensor", "Tensor")

    def patches_it(node):
        if isinstance(node, ast.Call):  # such as setattr(torch.Tensor, "name", value)
            return len(node.args) > 1 and is_tensor_class(node.args[0]) and isinstance(node.args[1], ast.Constant)
        return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_tensor_class(node.value)

    assert places_where(patches_it) == []


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_git_ignores_no_source_file():
    """Ruff and the wheel would pass over it too."""
    result = subprocess.run(["git", "check-ignore", "--no-index", *SOURCES], cwd=ROOT, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("", "")
