import os
import shutil

import pytest

from support.policies import sokoban_solver, world_solver
from support.saved_runs import careless_player, command, save_run

BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="session")
def careless_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("careless")
    return save_run(folder, careless_player, "ragen_sokoban_paper,ragen_bandit", {"ragen_bandit": {"rollouts": 2}})


@pytest.fixture(scope="session")
def careless_entry(careless_run, tmp_path_factory):
    entry = tmp_path_factory.mktemp("entry")
    assert command("submit", careless_run, "--name", "Careless", "--out", entry) == 0
    return entry


@pytest.fixture(scope="session")
def solver_run(tmp_path_factory):
    def solver(body):
        return (sokoban_solver if "Sokoban" in body["messages"][0]["content"] else world_solver)(body)

    folder = tmp_path_factory.mktemp("solver")
    return save_run(folder, solver, "ragen_sokoban_paper,agentic_rag_mini", model_args="model=solver")


@pytest.fixture(scope="module")
def browser():
    """Playwright only drives it, and downloads nothing."""
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip("there is no Chromium: install one, or name it in the variable CHROMIUM")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*quiet, "--disable-gpu", "--no-first-run"])


@pytest.fixture
def page(browser):
    """A page that must log no error, run nothing of a model's, and ask for nothing but local pages."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url.partition("#")[0].endswith(".html") or faults.append(request.url))
    yield page
    assert page.evaluate("window.hacked") is None
    page.close()
    assert faults == []
