import pytest
from hypothesis import settings

from ragen_tasks.envs.webshop.sources import MINI

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_download_and_no_real_cache(tmp_path_factory):
    """In this process and its children, every WebShop task plays the made-up catalogue unless a test names another."""
    with pytest.MonkeyPatch.context() as variables:
        variables.setenv("RAGEN_WEBSHOP_DIR", str(MINI))
        variables.setenv("RAGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_agent(tmp_path_factory):
    """The folder of a tiny model that writes random, mostly well-formed stack actions."""
    from support.tiny_model import train_tiny_agent

    return train_tiny_agent(tmp_path_factory.mktemp("tiny_agent"))


@pytest.fixture(scope="session")
def tiny_gamer(tmp_path_factory):
    """The folder of a tiny model that writes random, mostly valid actions in the four games."""
    from support.tiny_model import train_tiny_gamer

    return train_tiny_gamer(tmp_path_factory.mktemp("tiny_gamer"))
