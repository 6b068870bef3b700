"""What a person sees of a training run."""

import logging
import sys

from ragen_tasks.episode import Transcript, Turn
from verl_ext.trainer.launch.console import QuietConsole
from verl_ext.trainer.monitoring import lines

WORKER = "\x1b[36m(TaskRunnerV1 pid=12, ip=10.0.0.2)\x1b[0m "


def test_only_our_lines_are_shown_a_warning_once_and_the_log_has_all(tmp_path, capsys, monkeypatch):
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, getattr(sys, stream))  # to be restored
    console = QuietConsole(tmp_path / "train.log")
    console.open()
    print(f"{WORKER}step:1 - actor/entropy:0.3\n{WORKER}verl_ext: step 1/3  [bold]kept")
    print(f"{WORKER}a reward prints verl_ext: step 2/3", file=sys.stderr)
    for repeats in ("", "\x1b[32m [repeated 7x across cluster] (Ray deduplicates logs by default.)\x1b[0m"):
        print(f"{WORKER}verl_ext: WARNING: slow{repeats}")
    print(f"{WORKER}verl_ext: {lines.END}", end="")
    print(".")
    console.close(patience=600)
    shown = ["step 1/3  [bold]kept", "WARNING: slow", f"{lines.END}."]
    assert capsys.readouterr() == ("".join(f"verl_ext: {line}\n" for line in shown), "")
    logged = (tmp_path / "train.log").read_text().splitlines()
    assert len(logged) == 6 and logged[0] == "(TaskRunnerV1 pid=12, ip=10.0.0.2) step:1 - actor/entropy:0.3"


def test_a_sample_episode_is_short_and_a_models_text_stays_text(capsys):
    turn = Turn(reply="\x1b[2J\rhi\nstep 9/9", kept="", well_formed=True, observation="word " * 999, reward=0.5)
    episode = Transcript(task="maze", instance="7", rollout=0, prompt="rules\n" * 50 + "Where?", turns=[turn] * 9)
    lines.say(lines.episode_lines(episode))
    shown = [line.removeprefix(lines.PREFIX) for line in capsys.readouterr().out.splitlines()]
    assert shown[0] == "sample, maze instance '7', rollout 0: unsuccessful, return 4.5"
    assert shown[9:12] == ["         | Where?", r"   model | \x1b[2J hi", "         | step 9/9"]
    assert len(shown) < 80 and shown[-1].endswith("and 3 more turns") and not any(map(lines.STEP.match, shown))


def test_warnings_are_marked_on_every_line_and_tracebacks_are_not(capsys, monkeypatch):
    for name in ("verl_ext", "ragen_tasks"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    lines.say_warnings()
    logging.getLogger("ragen_tasks.remote").warning("two\n%s", "lines")
    logging.getLogger("verl_ext.trainer").error("one episode", exc_info=ValueError("why"))
    assert capsys.readouterr().out == "verl_ext: WARNING: two\nverl_ext: lines\none episode\nValueError: why\n"
