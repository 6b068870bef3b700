"""Several questions as one instance, and files that mix data sets."""

import json

import pytest

from ragen_tasks.data.questions.question import Question, joined
from ragen_tasks.envs.qa.scores import scores_of
from ragen_tasks.episode import StopReason
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_task
from support import write_rows
from support.evaluation import Recorder, evaluate
from verl_ext.trainer.monitoring.scores import mean_scores

GOLD = [["Oslo", "Christiania"], ["Ada Lovelace"], ["salt; pepper"]]
THREE = joined([Question(str(i), "Q", answers) for i, answers in enumerate(GOLD)])


@pytest.mark.parametrize(
    ("answer", "em_sum", "f1_sum"),
    [
        (THREE.answers[0], 3, 3),
        ("christiania\uff1bAda Lovelace; salt; pepper;", 3, 3),
        ("Oslo; Ada", 1, 1 + 2 / 3),
        ("; Ada Lovelace", 1, 1),
        ("Ada Lovelace; Oslo; salt pepper", 1, 1),
        ("Oslo; Ada Lovelace; salt pepper; and more", 2, 2 + 2 / 3),
        (None, 0, 0),
    ],
)
def test_answers_are_scored_by_position(answer, em_sum, f1_sum):
    scores = scores_of(answer, THREE, "squad")
    wanted = [em_sum, f1_sum, em_sum / 3, f1_sum / 3]
    assert [scores[name] for name in ("em_sum", "f1_sum", "em", "f1")] == pytest.approx(wanted)


def test_a_files_questions_are_joined_in_order_and_the_remainder_is_counted(tmp_path, caplog):
    rows = [{"question": f"Q{i}", "answer": f"a{i}", "context": [[f"T{i}", [f"word{i}"]]]} for i in range(5)]
    path = write_rows(tmp_path / "q", rows)
    task = load_task("agentic_rag_mini", env={"questions": path, "objectives": 2})
    first, second = task.instances("validation")
    assert (first["question"], second["id"], second["answers"]) == ("Q0?; Q1?", "2..3", ["a2; a3"])
    assert task.resources()["questions_left_over"] == 1 and "last 1 questions" in caplog.text

    episode = task.start(second)
    episode.step("<search>word3</search>")
    episode.step("<conclusion>a2; a0</conclusion>")
    played = episode.transcript
    assert "all 2 questions" in played.prompt and played.turns[0].observation == "[1] T3: word3"
    assert (played.stop_reason, played.success, played.score) == (StopReason.FINISHED, False, 0.5)
    assert (played.metrics["em"], played.metrics["em_sum"]) == (0.5, 1)
    with pytest.raises(InputError, match=r"has 5 questions, and env\.objectives joins 6"):
        load_task("agentic_rag_mini", env={"questions": path, "objectives": 6}).instances("validation")


def test_synthetic_questions_that_are_joined_keep_one_answer_each():
    env = {"objectives": [1, 200], "validation_size": 4, "hops": [2], "dead_end_rate": 0}
    instances = load_task("agentic_rag_mini", env=env).instances("validation")
    assert [len(instance["objectives"]) for instance in instances] == [1, 200, 1, 200]
    for instance in instances:
        facts = [text.rpartition(" is ")[0] for _, text in instance["passages"]]
        hops = [hop for objective in instance["objectives"] for hop in objective["path"]]
        assert {facts.count(f"The {hop['relation']} of {hop['subject']}") for hop in hops} == {1}


def test_a_mixed_file_gets_a_score_for_each_data_set_and_their_mean(tmp_path):
    pairs = [("nq", "Oslo"), ("nq", "Oslo"), ("nq", "Oslo city"), ("nq", "Oslo"), ("my set, dev", "Bergen")]
    rows = [{"data_source": source, "question": "Q?", "answer": answer} for source, answer in pairs]
    env = {"questions": str(write_rows(tmp_path / "q", rows)), "mode": "no_retrieval"}
    scores, transcripts = evaluate(Recorder("<answer>Oslo</answer>"), "agentic_rag_mini", {"env": env}, limit=None)
    wanted = {"em": 0.6, "em/nq": 0.75, "em/my_set_dev": 0, "em_macro": 0.375, "f1_macro": (3 + 2 / 3) / 8}
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted)
    in_training = mean_scores([transcript] for transcript in transcripts)
    assert {name: in_training[name] for name in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize("objectives", [None, 2])
def test_an_instance_is_plain_json_and_loses_nothing_as_a_record(tmp_path, objectives):
    row = {"question": "Q?", "answer": "a", "data_source": "nq", "level": None, "supporting_facts": [["T", 0]]}
    path = write_rows(tmp_path / "q", [row | {"context": [["T", ["Text."]]]}] * 2)
    own, synthetic = (
        load_task("agentic_rag_mini", env={**env, "objectives": objectives}).instances("validation")[0]
        for env in ({"questions": path}, {"validation_size": 1, "dead_end_rate": 0})
    )
    for instance in (own, synthetic):
        assert Question.of(instance).as_instance() == instance == json.loads(json.dumps(instance))
    assert own.get("objectives", [own])[0] == {
        "row": {"data_source": "nq", "level": None},
        **{"id": "0", "question": "Q?", "answers": ["a"], "source": "nq"},
        **{"supporting": [["T", "Text."]], "pool": str(path)},
    }
    assert synthetic.keys() == {"id", "question", "answers", "passages", "objectives" if objectives else "path"}
    assert synthetic.get("objectives", [synthetic])[0]["path"][0]["dead_end"] is None
