"""Runs a command as on a machine with an outward address, from a network namespace that nothing can leave.

    unshare -rn python -m support.isolated COMMAND...

It serves a judge on port 8000, and writes the addresses that anything listened on to `listening.json`. What
scripts/local-ray has set is undone, so that the command must guard itself. A recorder stands in for the requests of
Ray's dashboard, and writes to `requests.txt`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from support.chat_server import serve

OUTWARD = "192.0.2.1"  # reserved for documentation
RECORDER = """
import sys
if any(word.endswith("dashboard.py") for word in sys.orig_argv):
    import requests

    def record(session, method, url, **options):
        print(url, file=open({log!r}, "a"), flush=True)
        raise requests.ConnectionError

    requests.Session.request = record
    print("recording", file=open({log!r}, "a"), flush=True)
"""
GUARDS = ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "VLLM_HOST_IP")

if __name__ == "__main__":
    assert not any(psutil.net_if_stats()[name].isup for name in psutil.net_if_stats()), "not in a namespace of its own"
    for words in ("link set lo up", f"addr add {OUTWARD}/32 dev lo", f"route add default dev lo src {OUTWARD}"):
        subprocess.run(["ip", *words.split()], check=True, env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"})
    (home := Path("home").absolute()).mkdir()
    (home / "sitecustomize.py").write_text(RECORDER.format(log=str(Path("requests.txt").absolute())))
    env = {name: value for name, value in os.environ.items() if name not in GUARDS}
    env |= {"HOME": str(home), "PYTHONPATH": f"{home}:{os.environ['PYTHONPATH']}"}
    listening = {}
    with serve(lambda body: "CORRECT", 8000) as judge, subprocess.Popen(sys.argv[1:], env=env) as process:
        while process.poll() is None:
            for found in psutil.net_connections("tcp"):
                if found.status == psutil.CONN_LISTEN:
                    listening.setdefault(f"{found.laddr.ip} {found.laddr.port}", found.pid)
            time.sleep(0.5)
    Path("listening.json").write_text(json.dumps(listening))
    sys.exit(process.returncode or "s3cret" not in judge.heads[0])
