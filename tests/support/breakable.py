"""A task of sums in which one part can be broken, and a model that is wrong on a tenth of them."""

import json
import re
import threading
import time
from pathlib import Path

_queue = threading.Lock()


def trouble(folder, part, die):
    """Called by each part whenever it is used. plan.json says which misbehaves, how, and from which of its calls on."""
    plan = json.loads(Path(folder, "plan.json").read_text())
    if plan["part"] != part:
        return
    with _queue, Path(folder, "calls").open("a") as calls:
        is_due = calls.tell() == plan["call"]
        calls.write(".")
    died = Path(folder, "died")
    if plan["way"] == "raises":
        raise RuntimeError("out of order")
    if plan["way"] == "hangs" and is_due:
        time.sleep(20)
    if plan["way"] == "is slow":  # one call at a time, so that the last of a queue waits past any time limit
        with _queue:
            time.sleep(plan["seconds"])
    if plan["way"] == "dies and returns" and is_due:
        died.touch()
    if died.exists() and time.time() < died.stat().st_mtime + 0.3:
        die()


def refuse():
    raise ConnectionRefusedError("it is down")


def number_in(text):
    return int(re.search(r"twice (\d+)", text)[1])


def is_known(number):
    return number % 10 != 3


def reply(messages):
    """It looks the answer up where it can, and again after an error."""
    number, last = number_in(messages[0]["content"]), messages[-1]["content"]
    tool = next((name for name in ("double", "search") if f"<{name}>" in messages[0]["content"]), None)
    found = re.search(r"It is (\d+)", last)
    if tool and not found:
        return f"<{tool}>{number}</{tool}>"
    return f"<answer>{(found[1] if tool else 2 * number) if is_known(number) else 'no idea'}</answer>"
