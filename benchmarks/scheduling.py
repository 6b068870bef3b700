"""How long episodes take when replies or environments are slow, against the ideal schedule.

    python benchmarks/scheduling.py [replies] [steps] [verl]

replies  lm-eval plays 256 episodes of 5 turns on a server in another process, 64 requests at a time. A reply takes
         50 ms, or 5 s with a probability of 2%. The ideal is a simulation with the same delays and no overhead, in
         which calls leave in the order of their arrival. No schedule beats the lower bound: the longest episode, or
         all delays divided by 64.
steps    lm-eval plays 32 episodes whose steps take 0.5 s, with replies that take no time. Ideally all step at once.
verl     `main_ppo` samples those episodes from a tiny model. The ideal is the time that it takes with instant steps,
         plus 0.5 s a turn. Each time is the median of verl's `timing_s/gen` after the first training step.

lm-eval's times run from its request for the episodes to their return.
"""

import argparse
import heapq
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium
import yaml

ROOT = Path(__file__).resolve().parents[1]
IN_FLIGHT, FAST, SLOW, SLOW_SHARE = 64, 0.05, 5.0, 0.02
STEP_SECONDS = 0.5


class Sleeper(gymnasium.Env[str, str]):
    """A synchronous environment whose steps take `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        return "Go.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        time.sleep(self._seconds)
        return "Go.", float(len(action) % 2), False, False, {}


class Handler(BaseHTTPRequestHandler):
    """A chat API whose reply says how long it took. The request's seed decides that."""

    protocol_version = "HTTP/1.1"  # connections stay open, as on real servers
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        delay = SLOW if random.Random(body["seed"]).random() < SLOW_SHARE else FAST
        time.sleep(delay if body["model"] == "slow" else 0)
        message = {"role": "assistant", "content": f"<answer>{delay}</answer>"}
        data = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 4 * IN_FLIGHT


def write_task(folder: Path, episodes: int, turns: int, seconds: float, **keys: Any) -> Path:
    keys |= {"task": "sleeper", "env_id": f"{Path(__file__).resolve()}:Sleeper", "env": {"seconds": seconds}}
    keys |= {"instructions": "Go.", "validation_seeds": list(range(episodes)), "rollouts": 1, "max_turns": turns}
    path = folder / "sleeper.yaml"
    path.write_text(yaml.safe_dump(keys))
    return path


def evaluate(task: Path, url: str, model: str, seed: int = 0) -> tuple[float, list[list[float]]]:
    """The seconds that the episodes took, and the delays of each one's replies."""
    import lm_eval
    from lm_eval.models.openai_completions import LocalChatCompletion
    from lm_eval.tasks import TaskManager

    class Timed(LocalChatCompletion):
        def play_episodes(self, requests: list[Any]) -> list[str]:
            start = time.monotonic()
            self.transcripts = super().play_episodes(requests)
            self.seconds = time.monotonic() - start
            return self.transcripts

    lm = Timed(base_url=url, model=model, num_concurrent=IN_FLIGHT, seed=seed)
    manager = TaskManager(include_defaults=False, include_path=task.parent)
    lm_eval.simple_evaluate(model=lm, tasks=["sleeper"], task_manager=manager, bootstrap_iters=0)
    episodes = [json.loads(transcript)["turns"] for transcript in lm.transcripts]
    return lm.seconds, [[float(turn["actions"][0]) for turn in turns] for turns in episodes]


def ideal_seconds(delays: list[list[float]]) -> float:
    waiting, now = deque(delays), 0.0
    in_flight: list[tuple[float, list[float]]] = []
    while waiting or in_flight:
        while waiting and len(in_flight) < IN_FLIGHT:
            first, *rest = waiting.popleft()
            heapq.heappush(in_flight, (now + first, rest))
        now, rest = heapq.heappop(in_flight)
        if rest:
            waiting.append(rest)
    return now


def slow_replies(folder: Path, url: str) -> None:
    for seed in range(3):
        seconds, delays = evaluate(write_task(folder, 256, turns=5, seconds=0), url, "slow", seed)
        bound = max(*map(sum, delays), sum(map(sum, delays)) / IN_FLIGHT)
        report(f"slow replies, seed {seed} (lower bound {bound:.2f} s)", seconds, ideal_seconds(delays))


def slow_steps(folder: Path, url: str) -> None:
    for turns in (1, 5):
        seconds, _ = evaluate(write_task(folder, 32, turns, STEP_SECONDS), url, "instant")
        report(f"slow steps in lm-eval, {turns} an episode", seconds, turns * STEP_SECONDS)


def sampling_seconds(folder: Path, turns: int, seconds: float) -> float:
    task = write_task(folder, 4, turns, seconds, format="raw", max_tokens=4, prompt="short")
    overrides = [f"ext.tasks=[{task}]", "ext.device=cpu", "ext.max_tokens=null", "algorithm.adv_estimator=grpo"]
    overrides += [f"actor_rollout_ref.model.path={folder / 'model'}", "data.train_batch_size=8"]  # 4 rollouts each
    overrides += ["trainer.total_training_steps=8", "trainer.val_before_train=false", "trainer.test_freq=-1"]
    command = [ROOT / "scripts/local-ray", sys.executable, "-m", "verl.trainer.main_ppo", "+ext=starpo", *overrides]
    log = folder / "metrics.jsonl"
    variables = {**os.environ, "VERL_FILE_LOGGER_PATH": str(log)}
    subprocess.run([*command, "trainer.logger=[file]"], cwd=folder, env=variables, check=True, stdout=sys.stderr)
    steps = [json.loads(line)["data"] for line in log.read_text().splitlines()][1:]
    assert all(step["ext/response_length"] > 0.9 * turns for step in steps), "too few replies were actions"
    return median(step["timing_s/gen"] for step in steps)


def slow_steps_in_verl(folder: Path, url: str) -> None:
    from verl_ext.cli import main as verl_ext

    verl_ext(["warmup", "ragen_bandit", "-o", str(folder / "model"), "--steps=20", "--width=32", "--layers=1"])
    turns = 5
    instant, slow = (sampling_seconds(folder, turns, seconds) for seconds in (0, STEP_SECONDS))
    report(f"slow steps in verl, {turns} an episode ({instant:.2f} s if instant)", slow, instant + turns * STEP_SECONDS)


def report(case: str, seconds: float, ideal: float) -> None:
    print(f"{case:55} {seconds:6.2f} s, ideally {ideal:6.2f} s: {seconds / ideal:.2f}x", flush=True)


def main() -> None:
    cases = {"replies": slow_replies, "steps": slow_steps, "verl": slow_steps_in_verl}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases))
    names = parser.parse_args().cases
    with Server(("127.0.0.1", 0), Handler) as server, tempfile.TemporaryDirectory() as folder:
        multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
        for name in names:
            cases[name](Path(folder), f"http://127.0.0.1:{server.server_port}/v1")


if __name__ == "__main__":
    main()
