"""The OpenEnv adapter, against the real server on loopback."""

import asyncio
import os
import random
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from ragen_tasks.conformance import check_task
from ragen_tasks.envs.adapters.openenv_client import OpenEnvSession
from ragen_tasks.episode import Script, StopReason, rollout
from ragen_tasks.errors import InputError
from ragen_tasks.new_task import write_task
from ragen_tasks.spec import build_spec
from ragen_tasks.utils.threads import gather, run_blocking
from support import ROOT
from support.evaluation import over_http
from support.policies import bisection

TEMPLATE = ROOT / "ragen_tasks/templates/openenv"
PYTHON = Path(sys.prefix, "openenv/bin/python")


@pytest.fixture(scope="module")
def url():
    if not PYTHON.exists():
        pytest.skip("OpenEnv is not installed: run scripts/adapter-libraries")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, number = listener.getsockname()[1], listener.fileno()
        server = subprocess.Popen(
            [PYTHON, "-m", "support.openenv_server", str(number)],
            env={**os.environ, "PYTHONPATH": f"{TEMPLATE}:{ROOT / 'tests'}", "FASTMCP_CHECK_FOR_UPDATES": "off"},
            pass_fds=[number],
        )
    try:
        httpx.get(f"http://127.0.0.1:{port}/number/health", timeout=120, trust_env=False).raise_for_status()
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def open_task(url, **settings):
    return build_spec({"task": "mine", "kind": "openenv", "env_id": url, **settings}, None).open()


def play(task, *replies):
    return run_blocking(rollout(task.episode(task.instances("validation")[0]), Script(replies)))


@pytest.mark.parametrize("sessions", [1, 8])
def test_lm_eval_scores_a_server_from_a_short_yaml(url, sessions, tmp_path):
    assert len(write_task("openenv", "my_openenv", tmp_path).read_text().splitlines()) <= 6
    scores, transcripts, _ = over_http(
        lambda body: str(bisection(body)),
        task="my_openenv",
        model_args="num_concurrent=8",
        include_path=tmp_path,
        ragen={"env_id": f"{url}/number", "max_open_envs": sessions, "env": {"highest": 64}, "rollouts": 2},
        limit=4,
    )
    assert scores["success_rate"] == scores["mean_return"] == 1
    secrets = [random.Random(int(transcript.instance)).randint(1, 64) for transcript in transcripts]
    assert [int(transcript.turns[-1].reply) for transcript in transcripts] == secrets and len(secrets) == 8


def test_the_example_conforms(url):
    spec = open_task(f"{url}/number", max_turns=2, max_open_envs=2).spec
    assert [finding for finding in check_task(spec) if finding.fault] == []


def test_an_action_of_several_fields_is_json_and_a_bad_one_is_an_observation(url):
    bad = ["east", '{"east": "far"}', '{"east": NaN}', '{"east": 1, "up": 1}', "[" * 5000, ""]
    transcript = play(open_task(f"{url}/field"), *bad, '{"east": 1}', 'So: ```{"east": 0, "north": 2}```')
    assert '"required": ["east"]' in transcript.prompt and transcript.prompt.endswith("at: [0, 0]\ngoal: [1, 2]")
    assert "treasure" not in transcript.prompt
    assert all(turn.observation.startswith("That was no valid action") for turn in transcript.turns[:6])
    assert "east: Input should be a valid integer" in transcript.turns[1].observation
    assert (transcript.success, transcript.score, transcript.stop_reason) == (True, 1.5, StopReason.FINISHED)


def test_a_template_and_a_rule_of_success_read_the_observation(url):
    task = open_task(f"{url}/field", observation="Go to {goal}.", success="info.there")
    transcript = play(task, *['{"east": 0}'] * 5, '{"east": 1, "north": 2}')
    assert transcript.prompt.endswith("Go to [1, 2].")
    assert (transcript.success, transcript.score) == (True, -0.5)


def test_a_move_that_makes_the_game_raise_is_the_models_and_frees_its_session(url):
    task = open_task(f"{url}/field")
    transcript = play(task, '{"east": 13}')
    assert transcript.stop_reason is StopReason.CODE_ERROR and "fell off the map" in transcript.failure
    assert play(task, '{"east": 1, "north": 2}').success


def test_processes_wait_for_the_only_session(url):
    tasks = [open_task(f"{url}/field") for _ in range(3)]
    episodes = [task.episode(task.instances("validation")[0]) for task in tasks]
    plays = gather(rollout(episode, Script(['{"east": 1}', '{"east": 0, "north": 2}'])) for episode in episodes)
    assert [transcript.score for transcript in run_blocking(plays)] == [1.5] * 3


def test_asking_for_more_sessions_than_the_server_has_is_refused(url):
    task = open_task(f"{url}/field", max_open_envs=2)
    first = task.start(task.instances("validation")[0])
    try:
        with pytest.raises(InputError, match="max_open_envs is 2, and the OpenEnv server allows 1"):
            play(task)
    finally:
        first.close()


def test_an_environment_of_tools_lists_them(url):
    transcript = play(open_task(f"{url}/tools"), '{"tool_name": "add", "arguments": {"a": 40, "b": 2}}')
    assert "Add two numbers." in transcript.prompt
    assert "42" in transcript.turns[0].observation


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        ("/nothing", {}, "is no OpenEnv server"),
        ("/number?key=1", {}, "with no query or password"),
        ("/number", {"env": {"seed": 1}}, "each instance has its own seed"),
        ("/number", {"memory": "rewrite"}, "Set `format: tags`"),
    ],
)
def test_a_wrong_setting_is_named(url, path, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        open_task(url + path, **settings)


def test_a_server_that_is_down_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="Start the OpenEnv server first"):
            open_task(f"http://127.0.0.1:{unused.getsockname()[1]}")


def test_a_server_that_ignores_the_seed_stops_the_run(url):
    open_task(f"{url}/field").prepare(None)
    open_task(f"{url}/drifting", check_server=False).prepare(None)
    with pytest.raises(InputError, match="began seed 0 in two ways"):
        open_task(f"{url}/drifting").prepare(None)


def test_pings_are_answered_while_the_model_thinks():
    async def session(request):
        connection = web.WebSocketResponse(heartbeat=0.4)
        await connection.prepare(request)
        async for _ in connection:
            await connection.send_json({"type": "observation", "data": {"done": True}})
        return connection

    async def play_slowly():
        app = web.Application()
        app.router.add_get("/ws", session)
        async with TestServer(app, host="127.0.0.1") as server:
            own = OpenEnvSession(f"http://127.0.0.1:{server.port}", 1, None)
            await own.reset({})
            await asyncio.sleep(1)
            try:
                return await own.step({})
            finally:
                await own.close()

    assert asyncio.run(play_slowly()) == {"done": True}
