"""verl's stock entry point and config."""

import os
import subprocess
import sys
from types import SimpleNamespace

from hydra import compose, initialize_config_module

from support import ROOT, read_rows


def compose_config(*overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(overrides))


def main_ppo(folder, *overrides, **env):
    """Runs with Ray kept on this machine. Gives the exit code, the output, and the metrics by step."""
    log = folder / "metrics.jsonl"
    command = [ROOT / "scripts/local-ray", sys.executable, "-m", "verl.trainer.main_ppo", "+ext=agentic_rag"]
    result = subprocess.run(
        [*command, "ext.device=cpu", "trainer.logger=[file]", *overrides],
        cwd=folder,
        env={**os.environ, "VERL_FILE_LOGGER_PATH": str(log), "PYTHONPATH": str(ROOT / "tests"), **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    steps = {row["step"]: row["data"] for row in read_rows(log)} if log.exists() else {}
    return SimpleNamespace(code=result.returncode, output=result.stdout, steps=steps, folder=folder)
