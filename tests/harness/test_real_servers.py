"""SmolLM2-135M-Instruct behind llama.cpp and `transformers serve`. Opt-in, since it takes minutes:

micromamba create -p .llama -c conda-forge llama.cpp
LLAMA_SERVER=.llama/bin/llama-server pytest tests/harness/test_real_servers.py
"""

import os
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from huggingface_hub import hf_hub_download

from support import BIN
from support.evaluation import evaluate

pytestmark = [
    pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="opt-in: set LLAMA_SERVER to llama.cpp's server"),
    pytest.mark.timeout(1200),
]

SHORT = {"rollouts": 2, "max_turns": 2, "max_tokens": 12}
GREEDY = {**SHORT, "rollouts": 1, "temperature": 0}


@pytest.fixture(scope="module")
def folder():
    files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    paths = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in files]
    return Path(paths[0]).parent


@pytest.fixture(scope="module")
def llama(folder, tmp_path_factory):
    from support.to_gguf import write_gguf

    model = write_gguf(folder, tmp_path_factory.mktemp("gguf") / "model.gguf")
    return [os.environ["LLAMA_SERVER"], "--model", model, "--threads", "1", "--no-warmup", "--offline"]


@pytest.fixture(scope="module")
def on_hf(folder):
    return evaluate("hf", ragen=GREEDY, model_args=f"pretrained={folder},dtype=float32", device="cpu")[1]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(port, *words):
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen([*words, "--host", "127.0.0.1", "--port", str(port)], env=variables) as process:
        try:
            while not is_healthy(port):
                assert process.poll() is None
                time.sleep(0.2)
            yield process
        finally:
            process.kill()


def is_healthy(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success


def play(port, ragen, model="m", concurrent=1, **options):
    arguments = f"base_url=http://127.0.0.1:{port}/v1/chat/completions,model={model},num_concurrent={concurrent}"
    return evaluate("local-chat-completions", model_args=arguments, ragen=ragen, **options)


def calls(transcripts):
    return [(turn.reply, turn.prompt_tokens, turn.cut) for transcript in transcripts for turn in transcript.turns]


def test_llama_cpp_plays_as_hf_does_and_samples_by_the_seed(llama, port, on_hf):
    with serving(port, *llama, "-c", "4096", "-np", "1"):
        assert calls(play(port, GREEDY)[1]) == calls(on_hf)
        record = play(port, SHORT)[0]["record"]
    assert record["marks"] == {} and set(record["departures"]) == {"limit", *SHORT}


def test_llama_cpp_with_a_small_context_is_a_departure(llama, port):
    with serving(port, *llama, "-c", "256", "-np", "1"):
        scores, _ = play(port, {"rollouts": 1, "check_server": False})
    assert (scores["overflow_rate"], scores["failure_rate"]) == (1, 0)
    assert "server_context" in scores["record"]["departures"]


def test_llama_cpp_with_a_full_shared_cache_costs_no_episode(llama, port, capfd):
    with serving(port, *llama, "-c", "768", "-np", "4", "--kv-unified"):
        scores, _ = play(port, {**SHORT, "rollouts": 1, "max_turns": 1}, concurrent=4, limit=4)
    assert "Context size has been exceeded" in capfd.readouterr().err
    assert (scores["overflow_rate"], scores["failure_rate"]) == (0, 0)


def test_llama_cpp_may_restart_during_a_run(llama, port, on_hf, monkeypatch):
    from ragen_tasks.harness.watch import Watch

    words, replied = (*llama, "-c", "4096", "-np", "1"), Watch.replied
    with ExitStack() as servers:
        first = servers.enter_context(serving(port, *words))

        def restart_once(*args, **kwargs):
            if first.poll() is None:
                first.kill()
                first.wait()
                threading.Timer(20, servers.enter_context, [serving(port, *words)]).start()
            replied(*args, **kwargs)

        monkeypatch.setattr(Watch, "replied", restart_once)
        assert calls(play(port, GREEDY)[1]) == calls(on_hf)


def test_transformers_serve_plays_as_hf_does_and_its_greedy_decoding_is_marked(folder, port, on_hf):
    with serving(port, BIN / "transformers", "serve", folder, "--device", "cpu", "--dtype", "float32"):
        scores, transcripts = play(port, SHORT, model=folder)
    assert calls(transcripts[::2]) == calls(on_hf)
    assert list(scores["record"]["marks"]) == ["identical_rollouts"]
