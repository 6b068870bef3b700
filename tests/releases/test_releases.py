"""What a release promised still holds. Each folder here was written by its release, and is never edited."""

import shutil
from pathlib import Path

import pytest

from ragen_tasks.envs.qa.questions import open_corpus, read_questions
from ragen_tasks.report.runs import read_runs
from ragen_tasks.retrieval import RetrieverSettings, open_local
from ragen_tasks.spec import load_spec
from support.evaluation import Recorder, evaluate
from support.surface import surface
from verl_ext.trainer.checkpoints.manifest import read_state

FIRST = Path(__file__).parent / "0.1.0"


@pytest.mark.parametrize("path", sorted(FIRST.parent.glob("*/surface.txt")), ids=lambda path: path.parent.name)
def test_no_public_name_is_gone(path):
    assert set(path.read_text().splitlines()) - set(surface()) == set()


def test_a_task_keeps_its_meaning():
    task = load_spec(FIRST / "mine.yaml").open()
    episode = task.start(task.instances("validation")[0], 0)
    episode.step("<answer>Right || Right</answer>")
    assert (episode.transcript.success, episode.transcript.score) == (True, pytest.approx(10.8))


def test_cached_calls_are_not_paid_for_again(tmp_path):
    shutil.copy(FIRST / "calls_rank0.db", tmp_path)
    model = Recorder(lambda prompt: "")
    scores, _ = evaluate(model, "mine", include_path=FIRST, use_cache=str(tmp_path / "calls"))
    assert (scores["success_rate"], model.batches) == (1, [])


def test_results_and_entries_open_with_their_episodes():
    results, entry = read_runs([FIRST / "results", FIRST / "entry"])
    [searched] = results.tasks["agentic_rag_mini"].transcripts
    assert [(turn.actions, turn.popped) for turn in searched.turns] == [
        (["search"], 0),
        (["summary"], 1),
        (["conclusion"], 0),
    ]
    assert entry.tasks["ragen_bandit"].scores()["success_rate"] == 1


def test_an_index_still_fits_its_documents():
    retriever = open_local(
        open_corpus(FIRST / "documents"), RetrieverSettings(retriever="faiss", index=FIRST / "index")
    )
    assert retriever.search(["When does the boat leave?"], 1)[0][0].title == "Vell: Ferry"


def test_filtered_questions():
    assert read_questions(FIRST / "questions.jsonl") == [
        {"id": "7", "question": "Where does the ferry go?", "answers": ["Orsa"], "supporting": [["Vell: Ferry", ""]]}
    ]


def test_a_checkpoints_state():
    state = read_state(FIRST, needed=())
    assert (state.step, state.run.tasks, state.run.critic, state.dtype) == (30, ["bandit"], True, "float32")
