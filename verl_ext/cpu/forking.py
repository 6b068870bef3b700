"""Starts Ray's workers as forks of one process that has done their imports.

A run starts eight workers or more, one after another, and each would spend 5 to 12 s on the same imports. Ray runs
`python -m verl_ext.cpu.forking MODULE SCRIPT ARG...` in place of `python SCRIPT ARG...`. The first such call leaves a
template process behind, which imports MODULE. Each call has the template fork, hands the fork its arguments,
environment and streams, and stands in for it: when either of the two ends, so does the other.

What a module reads from the environment as it is imported, it reads from the first worker's. So this serves the CPU
backend only, whose workers differ in nothing but their ranks.
"""

import gc
import json
import os
import runpy
import shlex
import signal
import socket
import sys
import threading
from collections.abc import MutableMapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

_STREAMS = [0, 1, 2]


def fork_workers(runtime_env: MutableMapping[str, Any], module: str = "verl") -> None:
    """Set up the Ray that this process is about to start, unless the user has named a `py_executable`."""
    if sys.platform != "linux" or runtime_env.get("py_executable"):  # elsewhere system libraries do not survive a fork
        return
    runtime_env["py_executable"] = shlex.join([sys.executable, "-m", __name__, module])
    # Ray's spare workers lack the runtime environment, so they would never be used.
    os.environ.setdefault("RAY_enable_worker_prestart", "0")
    os.environ.setdefault("RAY_prestart_worker_first_driver", "0")
    os.environ.setdefault("RAY_worker_register_timeout_seconds", "600")  # the first one waits for the imports


def main(module: str, argv: list[str]) -> None:
    sys.path[0] = str(Path(argv[0]).parent)
    raylet = next((arg.partition("=")[2] for arg in argv if arg.startswith("--raylet-name=")), None)
    if raylet:
        address, owner = f"{raylet}.fork", os.getppid()
        if listener := _listen(address):
            if os.fork() == 0:
                _become(_serve(listener, module, owner))
                return
            listener.close()
        if _stand_in(address, argv):
            return
    os.execv(sys.executable, [sys.executable, *argv])  # the plain way, in which Ray reports a failed import


def _listen(address: str) -> socket.socket | None:
    """None, unless this is the first caller."""
    listener = socket.socket(socket.AF_UNIX)
    mask = os.umask(0o077)
    try:
        listener.bind(address)
    except OSError:
        listener.close()
        return None
    finally:
        os.umask(mask)
    listener.listen()
    return listener


def _stand_in(address: str, argv: list[str]) -> bool:
    """Ask for a fork and wait for its end. False if there is no template."""
    started = False
    with suppress(OSError), socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        socket.send_fds(line, [b"."], _STREAMS)
        line.sendall(json.dumps([argv, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        started = bool(line.recv(1))
        line.recv(1)
    return started


def _serve(listener: socket.socket, module: str, owner: int) -> socket.socket:
    """Be the template while process `owner` lives. Returns only in a fork, with the line to its stand-in."""
    os.setsid()  # Ray ends a worker's whole process group
    gc.disable()
    import_module(module)
    gc.freeze()  # no collection walks the modules again, which would also copy their pages
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.settimeout(1)
    while Path("/proc", str(owner)).exists():
        with suppress(TimeoutError):
            line, _ = listener.accept()
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return line
            line.close()
    os._exit(0)


def _become(line: socket.socket) -> None:
    """Run what the stand-in was started to run."""
    os.setpgid(0, 0)
    for received, stream in zip(socket.recv_fds(line, 1, len(_STREAMS))[1], _STREAMS, strict=True):
        os.dup2(received, stream)
        os.close(received)
    with line.makefile() as request:
        sys.argv, environment, folder = json.loads(request.readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    # Python reseeds its own generator in a fork. These would draw the same numbers in every worker.
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()

    def end_with_stand_in() -> None:
        with suppress(OSError):
            line.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    line.sendall(b".")
    threading.Thread(target=end_with_stand_in, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
