"""The examples of the OpenAI Agents SDK, LangGraph and pydantic-ai, in the Python of scripts/agent-frameworks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ragen_tasks.episode import Transcript
from support import ROOT

PYTHON = Path(os.environ.get("AGENT_FRAMEWORKS", Path(sys.prefix, "agent-frameworks")), "bin/python")
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}


@pytest.fixture(scope="module")
def plays():
    if not PYTHON.exists():
        pytest.skip("run scripts/agent-frameworks first")
    env = {**os.environ, **NO_TELEMETRY, "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    done = subprocess.run([PYTHON, "-m", "support.frameworks"], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "win over" not in done.stderr, done.stderr
    return [(Transcript.model_validate(own), keys) for own, keys in map(json.loads, done.stdout.splitlines())]


def test_each_framework_searches_and_its_typed_result_is_the_answer(plays):
    assert [transcript.task for transcript, _ in plays[::3]] == ["agents_sdk", "graph", "pydantic_agent"]
    for transcript, _ in plays:
        assert (transcript.failure, transcript.answer, transcript.success) == (None, "Tromvik", True), transcript.task
        first, second = transcript.turns
        assert (first.actions, first.invalid_actions, second.agent_call.parent) == (["search"], 0, 0)
    assert [keys for _, keys in plays[::3]] == [keys for _, keys in plays[1::3]]  # so a seeded run repeats
