#!/usr/bin/env python3
"""Start a retriever and a judge on their share of the GPUs, run a command on the rest, and stop them all.

    examples/train/with_servers.py --corpus wiki-18.jsonl --index wiki-18.index --judge Qwen/Qwen2.5-72B-Instruct \\
        examples/train/agentic_rag_3b_8gpus.sh [OVERRIDE...]

The command starts once both answer. It finds them in RETRIEVER, JUDGE and JUDGE_MODEL, and its hardware in
TRAIN_DEVICE and TRAIN_GPUS, as the scripts beside this one do. The servers listen on loopback, so use one machine.
"""

import argparse
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, build_opener

from ragen_tasks.utils.flashinfer import sampler_variables

_GRACE_SECONDS = 30


class Server(NamedTuple):
    """One that has been started."""

    name: str
    process: subprocess.Popen[bytes]
    health_url: str
    log: Path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", required=True, help="as for `verl-ext serve`")
    parser.add_argument("--index", help="a folder from `verl-ext index`, or a faiss file (default: BM25)")
    parser.add_argument("--retriever-gpus", type=int, choices=(0, 1), default=0, help="default: 0, on the CPU")
    parser.add_argument("--retriever-args", default="", help="more for `verl-ext serve`, as in ='--nprobe 1024'")
    parser.add_argument("--judge", help="a model for `vllm serve` (default: no judge)")
    parser.add_argument("--judge-gpus", type=int, default=4, help="default: 4")
    parser.add_argument("--judge-args", default="", help="more for `vllm serve`, as in ='--max-model-len 8192'")
    parser.add_argument("--cpu", action="store_true", help="use no GPU, and train on the CPU backend")
    parser.add_argument("--patience", type=float, default=3600, help="seconds for the servers to start (default: 3600)")
    parser.add_argument("--logs", type=Path, default=Path("outputs/servers"), help="default: outputs/servers")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script and its overrides, or any other command")
    arguments = parser.parse_args()
    arguments.command = arguments.command[arguments.command[:1] == ["--"] :]
    if not arguments.command:
        parser.error("name the command to run, such as examples/train/search_r1_3b_8gpus.sh")
    if arguments.judge_gpus < 1:
        parser.error("--judge-gpus must be at least 1")
    return arguments


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. A scheduler may have set it to a part of the machine."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    import torch

    return [str(number) for number in range(torch.cuda.device_count())]


def share_gpus(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """The command takes the first ones, then the judge, then the retriever."""
    if arguments.cpu:
        return {"command": [], "judge": [], "retriever": []}
    gpus, judge = visible_gpus(), arguments.judge_gpus if arguments.judge else 0
    left = len(gpus) - judge - arguments.retriever_gpus
    if left < 1:
        sys.exit(
            f"Of {len(gpus)} GPUs the servers would take {len(gpus) - left}, and leave the command none. "
            "Lower --judge-gpus or --retriever-gpus, or pass --cpu."
        )
    return {"command": gpus[:left], "judge": gpus[left : left + judge], "retriever": gpus[left + judge :]}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start(running: ExitStack, command: list[str], gpus: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """In a process group of its own, which ends with `running`."""
    variables = {
        **os.environ,
        **sampler_variables(),
        **options.pop("variables", {}),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
    }
    try:
        process = subprocess.Popen(command, env=variables, start_new_session=True, **options)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}.")
    running.callback(stop, process)
    return process


def stop(process: subprocess.Popen[bytes]) -> None:
    """End a process and its children, by force if need be."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_SECONDS)


def check_alive(servers: list[Server]) -> None:
    for server in servers:
        if server.process.poll() is not None:
            last_lines = "\n".join(server.log.read_text(errors="replace").splitlines()[-10:])
            sys.exit(
                f"The {server.name} exited with code {server.process.returncode}. {server.log} ends:\n{last_lines}"
            )


def wait_until_ready(servers: list[Server], patience: float) -> None:
    deadline = time.monotonic() + patience
    for server in servers:
        while not answers(server.health_url):
            check_alive(servers)
            if time.monotonic() > deadline:
                sys.exit(f"The {server.name} is not ready after {patience:g} s (--patience). See {server.log}.")
            time.sleep(0.2)
        print(f"The {server.name} is ready.", flush=True)


def answers(url: str) -> bool:
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=2):
            return True
    except (OSError, HTTPException):
        return False


def main() -> int:
    arguments = parse_arguments()
    gpus = share_gpus(arguments)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as SIGHUP is under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    arguments.logs.mkdir(parents=True, exist_ok=True)
    variables = {"TRAIN_DEVICE": "cpu" if arguments.cpu else "cuda", "TRAIN_GPUS": str(len(gpus["command"]) or 1)}
    servers: list[Server] = []

    with ExitStack() as running:

        def serve(name: str, command: list[str], health_path: str) -> str:
            port = free_port()
            log, url = arguments.logs / f"{name}_{port}.log", f"http://127.0.0.1:{port}"
            print(f"Starting the {name} on {in_words(gpus[name])}, with its output in {log}.", flush=True)
            output = running.enter_context(log.open("wb"))
            command = [*command, "--host", "127.0.0.1", "--port", str(port)]
            process = start(running, command, gpus[name], stdout=output, stderr=subprocess.STDOUT)
            servers.append(Server(name, process, url + health_path, log))
            return url

        retriever = [sys.executable, "-m", "verl_ext.cli", "serve", arguments.corpus]
        retriever += ["--index", arguments.index] if arguments.index else []
        retriever += ["--device", "cuda:0"] if gpus["retriever"] else []
        variables["RETRIEVER"] = serve("retriever", retriever + shlex.split(arguments.retriever_args), "/info")
        if arguments.judge:
            judge = ["vllm", "serve", arguments.judge, "--tensor-parallel-size", str(len(gpus["judge"]) or 1)]
            url = serve("judge", judge + shlex.split(arguments.judge_args), "/health")
            variables |= {"JUDGE": f"{url}/v1", "JUDGE_MODEL": arguments.judge}
        wait_until_ready(servers, arguments.patience)

        print(f"Running {arguments.command[0]} on {in_words(gpus['command'])}.", flush=True)
        command = start(running, arguments.command, gpus["command"], variables=variables)
        while command.poll() is None:
            check_alive(servers)
            time.sleep(0.2)
        return command.returncode if command.returncode >= 0 else 128 - command.returncode


def in_words(gpus: list[str]) -> str:
    return f"GPU {', '.join(gpus)}" if gpus else "the CPU"


if __name__ == "__main__":
    sys.exit(main())
