"""A Ray cluster on this machine: a head with no GPU, and two nodes with a logical one each."""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from support import ROOT
from support.verl_runs import PYTHONPATH


@contextmanager
def ray_cluster(**env):
    """Yields the variables with which a job joins. Workers inherit `env`, and not the job's variables or folder."""
    token = {"RAY_AUTH_TOKEN": secrets.token_hex()}  # the job has another scratch HOME, so no file can carry it
    with (
        TemporaryDirectory(dir="/tmp") as folder,  # sockets need short paths; and no other run may find this cluster
        subprocess.Popen(
            [ROOT / "scripts/local-ray", sys.executable, "-m", __name__],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": PYTHONPATH, "RAY_TMPDIR": folder, **token, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:"), address
        yield {"RAY_ADDRESS": address, **token}


def serve_until_input_ends():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(num_cpus=0, include_dashboard=False)
    for _ in range(2):
        cluster.add_node(num_cpus=8, num_gpus=1)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    serve_until_input_ends()
