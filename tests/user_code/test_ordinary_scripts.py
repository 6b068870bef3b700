"""Code that knows nothing of threads, in episodes that run at once."""

import asyncio
import socket
import textwrap

import pytest

from ragen_tasks import load_task
from ragen_tasks.episode import Script, StopReason, rollout
from ragen_tasks.errors import InputError
from ragen_tasks.harness.settings import run_digest
from ragen_tasks.metrics import instance_scores
from ragen_tasks.user_code.blame import Bug
from ragen_tasks.utils.threads import Worker, gather, run_blocking
from support.evaluation import over_http
from support.own_code import QUESTION, own_task, own_yaml, played

HEAD = "import asyncio, contextlib, io, os, sqlite3, sys, threading, time\n"


def tool_task(folder, setup, body, kind="def", **keys):
    code = f'{HEAD}{setup}\n{kind} f(text: str):\n    "Doc."\n{textwrap.indent(body, "    ")}'
    return own_task(folder, code, **{"tools": ["own.py:f"], **keys})


def at_once(task, texts):
    episodes = [task.episode({**QUESTION, "id": str(number)}) for number in range(len(texts))]
    scripts = [Script([f"<f>{text}</f>", "<answer>x</answer>"]) for text in texts]
    return gather(map(rollout, episodes, scripts))


def results(transcripts):
    return [transcript.turns[0].observation for transcript in transcripts]


SCRIPTS = {
    "stdout": (
        "",
        "with contextlib.redirect_stdout(io.StringIO()) as out:\n  time.sleep(.01); print(text)\nreturn out.getvalue()",
    ),
    "global": ("last = None", "global last\nlast = text\ntime.sleep(.01)\nreturn last"),
    "dict": ("kept = {}\ndef keep(text): kept['x'] = text", "keep(text)\ntime.sleep(.01)\nreturn kept['x']"),
    "file": (
        "NAME = __file__ + '.tmp'",
        "with open(NAME, 'w') as file: file.write(text)\ntime.sleep(.01)\nreturn open(NAME).read()",
    ),
    "sqlite": ("db = sqlite3.connect(':memory:')", "return db.execute('select ?', [text]).fetchone()[0]"),
    "lock": ("lock = threading.Lock()", "with lock: time.sleep(.1)\nreturn text"),
}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("has_main_thread", [True, False])
def test_calls_that_share_state_give_their_own_results(tmp_path, name, has_main_thread):
    texts = [f"t{number}" for number in range(8)]

    def play():
        return results(run_blocking(at_once(tool_task(tmp_path, *SCRIPTS[name], tool_timeout=0.5), texts)))

    assert (play() if has_main_thread else Worker().submit(play).result(60)) == texts


@pytest.mark.parametrize(
    "setup", ["met = [threading.Barrier(4)]", "THREAD_SAFE = True\nmet = {0: threading.Barrier(4)}; eval"]
)
def test_other_calls_overlap(tmp_path, setup):
    task = tool_task(tmp_path, setup, "met[0].wait(20)\nreturn text" + ("\neval" if "eval" in setup else ""))
    assert results(run_blocking(at_once(task, "abcd"))) == list("abcd")


def test_a_queue_that_cannot_be_seen_is_not_on_the_clock_and_a_slow_call_is(tmp_path):
    setup, texts = "THREAD_SAFE = True\nlock = threading.Lock()", ["0.1"] * 12
    queued = tool_task(tmp_path, setup, "with lock: time.sleep(float(text))\nreturn text", tool_timeout=0.6)
    assert results(run_blocking(at_once(queued, texts))) == texts
    free = tool_task(tmp_path, "", "time.sleep(float(text))\nreturn text", tool_timeout=0.6)
    late = "Error: f gave no result in 0.6 s."
    transcripts = run_blocking(at_once(free, ["1", "1", "0", "1", "0"]))
    assert results(transcripts) == [late, late, "0", late, "0"]
    assert instance_scores(transcripts)["tool_timeout_rate"] == 0.6


@pytest.mark.parametrize(
    ("kind", "text", "result"),
    [
        ("def", "9**387420489", "gave no result"),
        ("def", "sys.exit(0)", "SystemExit"),
        ("async def", "sys.exit(0)", "SystemExit"),
        ("async def", "time.sleep(30)", "gave no result"),
    ],
)
def test_one_call_neither_ends_nor_freezes_the_others(tmp_path, kind, text, result):
    task = tool_task(tmp_path, "", "return eval(text)", kind, tool_timeout=0.5)
    first, bad, *rest = results(run_blocking(at_once(task, ["1", text, "2", "3"])))
    assert result in bad and [first, *rest] == ["1", "2", "3"]


def test_an_object_stays_on_its_thread_after_a_time_out(tmp_path):
    code = f"""{HEAD}
class Notes:
    def __init__(self):
        self.db = sqlite3.connect(":memory:")
    def f(self, seconds: float):
        "Doc."
        time.sleep(seconds)
        return self.db.execute("select 7").fetchone()[0]
"""
    transcript = played(own_task(tmp_path, code, tools=["own.py:Notes"], tool_timeout=0.6), ["<f>0.8</f>", "<f>0</f>"])
    assert [turn.observation for turn in transcript.turns] == ["Error: f gave no result in 0.6 s.", "7"]


@pytest.mark.parametrize(
    ("body", "text", "is_the_models"),
    [
        ("sqlite3.connect('/no/such/folder/db')", "x", False),
        ("sqlite3.connect(':memory:').execute(text)", "select nonsense", True),
        ("raise ConnectionError", "x", False),
        ("raise ConnectionError", "http://a.address.that.the.model.made.up", True),
        ("try: raise ConnectionResetError\nexcept OSError as error: raise RuntimeError('no') from error", "x", False),
        ("int(text)", "connection refused", True),
    ],
)
def test_a_tools_service_is_infrastructure_and_its_arguments_are_the_models(tmp_path, body, text, is_the_models):
    [transcript] = asyncio.run(at_once(tool_task(tmp_path, "", body), [text]))
    assert transcript.stop_reason is (StopReason.FINISHED if is_the_models else StopReason.FAILED)
    assert instance_scores([transcript]).get("tool_error_rate") == (1 if is_the_models else None)


def test_a_connection_that_stays_silent_is_infrastructure(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        body = f"return urlopen('http://127.0.0.1:{silent.getsockname()[1]}').read()"
        task = tool_task(tmp_path, "from urllib.request import urlopen", body, tool_timeout=0.3)
        assert played(task, ["<f>x</f>"]).stop_reason is StopReason.FAILED


def test_a_failure_is_a_bug_only_if_it_is_the_same_whatever_the_model_writes(tmp_path):
    texts = [f"t{number}" for number in range(40)]
    with pytest.raises(Bug, match=r"(?s)Traceback.*own\.py.*NameError.*the tool f failed in this way on 30 instances"):
        run_blocking(at_once(tool_task(tmp_path, "", "return typo", max_open_envs=1), texts))
    task = tool_task(tmp_path, "", "return int(text)")
    run_blocking(at_once(task, texts))
    task.check_for_bugs()
    task = tool_task(tmp_path, "", "time.sleep(float(text))\nreturn 1 / float(text)")  # the failures end first
    run_blocking(at_once(task, ["0", "0", "0", "0.2"] * 20))
    task.check_for_bugs()


def test_a_tool_that_breaks_for_good_stops_even_a_short_run(tmp_path):
    task = tool_task(tmp_path, "calls = []", "calls.append(1)\nassert len(calls) < 5, 'gone'")
    run_blocking(at_once(task, "abcdefghij"))
    with pytest.raises(Bug, match="gone"):
        task.check_for_bugs()


@pytest.mark.parametrize(("keys", "most"), [({}, 8), ({"max_open_envs": 3}, 3)])
def test_open_episodes_are_bounded_and_tool_errors_are_named(tmp_path, caplog, keys, most):
    code = f"""
        class Tools:
            def __init__(self):
                print("+", end="", file=open({str(tmp_path / "log")!r}, "a"), flush=True)
            def f(self, text: str):
                "Doc."
                return int(text)
            def close(self):
                print("-", end="", file=open({str(tmp_path / "log")!r}, "a"), flush=True)
    """
    own_yaml(tmp_path, code, tools=["own.py:Tools"], max_turns=1, **keys)
    caplog.set_level("INFO", "lm_eval")
    options = {"model_args": "num_concurrent=2", "task": "own", "include_path": str(tmp_path), "limit": 40}
    over_http(lambda body: f"<f>x{body['seed'] % 99991}</f>", **options)
    log = (tmp_path / "log").read_text()
    assert max(log[:end].count("+") - log[:end].count("-") for end in range(len(log))) in range(2, most + 1)
    assert "unsuccessful episodes: tool errors (40 of 40)" in caplog.text and "f: Error: ValueError" in caplog.text


def test_each_task_gets_its_own_helper_and_an_edited_one_changes_the_digest(tmp_path):
    def task_in(name, value, code="import helper\ndef f(): 'Doc.'; return helper.VALUE"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "helper.py").write_text(f"VALUE = {value!r}")
        task = own_task(folder, code, tools=["own.py:f"])
        task.episode(QUESTION)
        return task, run_digest(task.spec)

    (first, digest), (second, _), (edited, new_digest) = task_in("a", "a"), task_in("b", "b"), task_in("a", "aa")
    assert [results([played(task, ["<f></f>"])]) for task in (first, second, edited)] == [["a"], ["b"], ["aa"]]
    assert digest != new_digest


def test_a_helper_that_is_imported_late_cannot_have_a_namesake(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "late_helper.py").touch()
        own_yaml(tmp_path / name, "def f(): 'Doc.'; import late_helper", tools=["own.py:f"])
    load_task(tmp_path / "a/own.yaml").episode(QUESTION)
    with pytest.raises(InputError, match="have one name"):
        load_task(tmp_path / "b/own.yaml").episode(QUESTION)


def test_check_finds_shared_state_that_the_source_does_not_show(tmp_path):
    from ragen_tasks.conformance import check_task

    task = tool_task(tmp_path, "THREAD_SAFE = True\n" + SCRIPTS["global"][0], SCRIPTS["global"][1])
    [fault] = [finding.fault for finding in check_task(task.spec) if finding.fault]
    assert "THREAD_SAFE = False" in fault
