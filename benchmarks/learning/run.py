"""The learning experiments of docs/results.md.

    python benchmarks/learning/run.py              lists the stages, and which of them are done
    python benchmarks/learning/run.py 'memory/*'   runs those that match and are not done, with what they need

Run it again to go on after an interruption. Evaluation and RL resume, and a warm start begins again.
"""

import argparse
import os
import shutil
from fnmatch import fnmatch
from pathlib import Path

import agent
import bandit
import gem_game
import joined
import memory
import protocols
import xquad
from stages import HERE, Runner

STAGES = [stage for module in (xquad, joined, memory, bandit, gem_game, protocols, agent) for stage in module.STAGES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="STAGE", help="a name, or a pattern with * and ?")
    parser.add_argument("--out", type=Path, default=Path("outputs/learning"), help="for models and transcripts")
    parser.add_argument("--results", type=Path, default=HERE / "results", help="an empty folder repeats everything")
    args = parser.parse_args()
    runner = Runner(args.results.absolute())
    if not args.patterns:
        for stage in STAGES:
            print("done " if runner.result(stage) else "to do", stage.name)
        return

    chosen = []
    for pattern in args.patterns:
        if not (matching := [stage for stage in STAGES if fnmatch(stage.name, pattern)]):
            parser.error(f"no stage matches {pattern!r}. Run it with no argument for the list.")
        chosen += matching
    shutil.copytree(HERE / "tasks", args.out / "tasks", dirs_exist_ok=True)
    os.chdir(args.out)
    for stage in chosen:
        runner.finish(stage)


if __name__ == "__main__":
    main()
