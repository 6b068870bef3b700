"""How much of an `lm_eval` run's CPU time goes to this package.

    python benchmarks/lm_eval_share.py [LM_EVAL_ARGUMENT ...]

It runs lm-eval's command line in this process, and samples the stack on a CPU timer. Ours is all that happens below
one of our frames, tokenising and the libraries that we import included. It ends only where we call back into
lm-eval's own work, which is reading its tasks and running the model, and starts again in a hook of ours.
"""

import runpy
import signal
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from types import FrameType

DEFAULTS = [
    *("--model", "hf", "--model_args", "pretrained=HuggingFaceTB/SmolLM2-135M-Instruct,dtype=float32"),
    *("--device", "cpu", "--tasks", "ragen_sokoban", "--limit", "2", "--metadata", '{"ragen": {"rollouts": 1}}'),
]
OURS = tuple(f"{Path(find_spec(name).origin).parent}/" for name in ("ragen_tasks", "verl_ext"))
HOSTS_WORK = {("huggingface.py", "_model_generate"), ("_index.py", "build"), ("_yaml_loader.py", "load_yaml")}


def owner(frame: FrameType | None) -> str | None:
    """Our innermost function on the stack, unless the time is the host's."""
    while frame:
        path, name = frame.f_code.co_filename, frame.f_code.co_name
        if path.startswith(OURS):
            return f"{Path(path).name}:{name}"
        if "/transformers/models/" in path and name == "forward":
            break
        if "lm_eval" in path and (path.rpartition("/")[2], name) in HOSTS_WORK:
            break
        frame = frame.f_back
    return None


def main() -> None:
    seconds: Counter[str | None] = Counter({None: time.process_time()})

    def sample(_: int, frame: FrameType | None) -> None:
        seconds[owner(frame)] += time.process_time() - seconds.total()  # a long native call delays the signal

    sys.argv = ["lm_eval", *DEFAULTS, *sys.argv[1:]]
    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)
    try:
        runpy.run_module("lm_eval", run_name="__main__")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    whole, hosts = seconds.total(), seconds.pop(None)
    print(f"Ours: {whole - hosts:.2f} of {whole:.0f} CPU seconds, {1 - hosts / whole:.2%}")
    for name, own in seconds.most_common(8):
        print(f"{own:8.2f}  {name}")


if __name__ == "__main__":
    main()
