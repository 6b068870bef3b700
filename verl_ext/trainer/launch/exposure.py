"""Keeping a run that has no cluster on this machine: it listens on loopback alone, and reports to nobody."""

import atexit
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path

from verl_ext.trainer import compat

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
#: TransferQueue and vLLM's server, which check nobody, take their address from Ray.
_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,  # between the GPUs of one machine, sockets only set the links up
}


def stay_on_this_machine() -> None:
    """Call this before Ray starts. Its processes inherit the variables."""
    os.environ.update(_VARIABLES)
    # Even with usage statistics off, Ray's dashboard asks cloud metadata addresses who its host is, unless its home
    # folder has this file. So that one process gets another home.
    home = Path(tempfile.mkdtemp(prefix="verl_ext_"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").symlink_to(Path.home() / ".ray")  # its token
    compat.start_ray_on_loopback({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()})
