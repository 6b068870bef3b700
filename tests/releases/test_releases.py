"""What a release promised still holds. Each folder here was written by its release, and is never edited."""

import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest

from ragen_tasks.data.questions.reading import read_questions
from ragen_tasks.report.runs import read_runs
from ragen_tasks.results.steps import read_steps
from ragen_tasks.retrieval import RetrieverSettings, open_corpus, open_local
from ragen_tasks.spec import load_spec
from support import read_rows
from support.chat_server import serve
from support.evaluation import Recorder, evaluate
from support.surface import surface
from verl_ext.cli import main
from verl_ext.trainer.checkpoints.manifest import best, read_state

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(path.parent.name for path in HERE.glob("*/mine.yaml")))
def release(request):
    return HERE / request.param


def test_no_documented_name_is_gone():
    lists = HERE / "documented_in_0.2.0.txt", HERE / "0.3.0/documented.txt"
    assert {name for path in lists for name in path.read_text().splitlines()} - set(surface()) == set()


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("ragen_tasks", "load_task"),
        ("ragen_tasks.harness", "MultiTurnTask register"),
        ("ragen_tasks.spec", "load_spec TaskSpec key Trait"),
        ("ragen_tasks.errors", "ServerError"),
        ("ragen_tasks.episode.encoding", "encode_prompt"),
        ("ragen_tasks.episode", "rollout Policy.reply Reply Session Environment Opening StepResult Tool Format Turn"),
        ("ragen_tasks.episode", "Task.instances Task.episode Task.start Memory.rules Memory.drops StopReason"),
        ("ragen_tasks.episode", "Episode.messages Episode.step Episode.done Transcript.context"),
        ("ragen_tasks.episode", "Memory.edit Memory.tools Edit Request Reading State ToolCall"),
        ("verl_ext.popmask", "pack pack_forest Row guard"),
        ("verl_ext.trainer", "packed_output"),
    ],
)
def test_the_documented_python_names_are_there(module, names):
    assert all(resolve_name(f"{module}:{name}") for name in names.split())


def test_the_keys_that_were_under_env_keep_their_meaning():
    spec = load_spec("agentic_rag_mini", {"env": {"pop_rule": "one", "outcome": "f1", "memory_actions": True}})
    assert spec == load_spec("agentic_rag_mini", {"pop_rule": "one", "outcome": "f1"}) != load_spec("agentic_rag_mini")
    baseline = load_spec("agentic_rag_mini_paper", {"env": {"pop_rule": "one", "memory_actions": False}})
    assert (baseline.memory, baseline.pop_rule) == ("full", "stretch")


def test_a_task_keeps_its_meaning(release):
    task = load_spec(release / "mine.yaml").open()
    episode = task.start(task.instances("validation")[0], 0)
    episode.step("<answer>Right || Right</answer>")
    assert (episode.transcript.success, episode.transcript.score) == (True, pytest.approx(10.8))


def test_cached_calls_are_not_paid_for_again(release, tmp_path):
    shutil.copy(release / "calls_rank0.db", tmp_path)
    model = Recorder(lambda prompt: "")
    scores, _ = evaluate(model, "mine", include_path=release, use_cache=str(tmp_path / "calls"))
    assert (scores["success_rate"], model.batches) == (1, [])


def test_cached_verdicts_are_not_paid_for_again(tmp_path):
    shutil.copy(HERE / "0.3.0/verdicts_rank0.db", tmp_path)
    with serve(lambda body: "INCORRECT", port=18731) as judge:  # its address is part of the key
        ragen = {"outcome": "judge", "judge": {"url": judge.url, "model": "m"}}
        scores, _ = evaluate(Recorder(lambda _: ""), "agentic_rag_mini", ragen, use_cache=str(tmp_path / "verdicts"))
    assert (scores["success_rate"], judge.bodies) == (1, [])


@pytest.mark.parametrize(
    ("rule", "kept", "searches"), [("mask", "(hidden)", 2), ("compact", "Nothing yet.", 0), ("fold", "Not found.", 0)]
)
def test_edited_contexts_open_as_they_were_sent(rule, kept, searches):
    [run] = read_runs([HERE / f"0.3.0/{rule}_results"])
    [episode] = run.tasks[f"memory_easy_{rule}"].transcripts
    _, *turns = (message["content"] for message in episode.context(len(episode.turns) - 1))
    assert kept in "".join(turns) and sum(turn.startswith("<search>") for turn in turns) == searches


def test_results_and_entries_open_with_their_episodes(release):
    results, entry = read_runs([release / "results", release / "entry"])
    [searched] = results.tasks["agentic_rag_mini"].transcripts
    assert [(turn.actions, turn.popped) for turn in searched.turns] == [
        (["search"], 0),
        (["summary"], 1),
        (["conclusion"], 0),
    ]
    assert entry.tasks["ragen_bandit"].scores()["success_rate"] == 1


def test_an_index_still_fits_its_documents(release):
    retriever = open_local(
        open_corpus(release / "documents"), RetrieverSettings(retriever="faiss", index=release / "index")
    )
    assert retriever.search(["When does the boat leave?"], 1)[0][0].title == "Vell: Ferry"


def test_filtered_questions(release):
    assert read_questions(release / "questions.jsonl") == [
        {"id": "7", "question": "Where does the ferry go?", "answers": ["Orsa"], "supporting": [["Vell: Ferry", ""]]}
    ]


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.1.0", (30, ["bandit"], True, "float32")),
        ("0.2.0", (3, ["bandit", "sokoban", "frozenlake", "webshop"], False, "float32")),
        ("0.3.0", (3, ["agentic_rag_mini"], False, "float32")),
    ],
)
def test_a_checkpoints_state(version, expected):
    state = read_state(HERE / version, needed=())
    assert (state.step, state.run.tasks, state.run.critic, state.dtype) == expected


def test_a_training_run_opens_with_its_curve_its_episodes_and_its_validation():
    release = HERE / "0.3.0"
    assert [round(step.metrics["ext/grad_norm"], 2) for step in read_steps(release / "run")] == [0.64, 0.41, 0]
    [batch] = read_runs([release / "run"])
    assert (batch.stage.step, len(batch.tasks["agentic_rag_mini"].transcripts)) == (3, 8)
    assert best([release, HERE / "0.2.0"]) == release


def test_native_calls_an_agents_calls_and_a_training_batch_open():
    tools, agent, batch = read_runs(
        [HERE / "0.2.0" / name for name in ("tool_results", "agent_results", "transcripts")]
    )
    [ledger] = tools.tasks["ledger"].transcripts
    assert [call.result for call in ledger.turns[0].written_calls][1] == "450"
    assert (ledger.turns[1].popped, ledger.answer) == (1, "992")
    [researched] = agent.tasks["researcher"].transcripts
    assert all(turn.agent_call for turn in researched.turns) and len(researched.turns) > 1
    [shopped] = batch.tasks["webshop"].transcripts
    assert (batch.stage.step, shopped.turns[0].actions) == (3, ["search[hand cream]"])


@pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
def test_a_teachers_episodes_are_still_written_with_their_keys(tmp_path, version):
    assert main(["warmup", "agentic_rag_mini", "--episodes", "1", "--write-episodes", str(tmp_path / "new.jsonl")]) == 0
    old, new = (read_rows(path)[0] for path in (HERE / version / "episodes.jsonl", tmp_path / "new.jsonl"))
    assert old.keys() <= new.keys() and old["format_version"] == new["format_version"]
