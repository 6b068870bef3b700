import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_agent(tmp_path_factory):
    """The folder of a tiny model that writes random, mostly well-formed stack actions."""
    from support.tiny_model import train_tiny_agent

    return train_tiny_agent(tmp_path_factory.mktemp("tiny_agent"))
