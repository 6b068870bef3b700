import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from ragen_tasks.envs.games.webshop.sources import MINI

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files of slow tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.getparent(pytest.Module).get_closest_marker("slow"))


def trained_once(train, tmp_path_factory):
    """xdist's workers share the parent of their temporary folders. RAGEN_TEST_MODELS keeps the models between runs."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    folder = Path(os.environ.get("RAGEN_TEST_MODELS", shared)) / train.__name__
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            shutil.move(train(tmp_path_factory.mktemp("draft")), folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def no_download_and_no_real_cache(tmp_path_factory):
    """In this process and its children, every WebShop task plays the made-up catalogue unless a test names another."""
    with pytest.MonkeyPatch.context() as variables:
        variables.setenv("RAGEN_WEBSHOP_DIR", str(MINI))
        variables.setenv("RAGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def short_pauses_for_users_code(monkeypatch):
    monkeypatch.setattr("ragen_tasks.user_code.runner.FIRST_PAUSE", 0.02)


@pytest.fixture(scope="session")
def tiny_agent(tmp_path_factory):
    """The folder of a tiny model that writes random, mostly well-formed stack actions."""
    from support.tiny_model import train_tiny_agent

    return trained_once(train_tiny_agent, tmp_path_factory)


@pytest.fixture(scope="session")
def tiny_gamer(tmp_path_factory):
    """The folder of a tiny model that writes random, mostly valid actions in the four games."""
    from support.tiny_model import train_tiny_gamer

    return trained_once(train_tiny_gamer, tmp_path_factory)
