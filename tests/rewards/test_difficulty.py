import argparse
from unittest.mock import patch

import lm_eval
import pytest
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager

from ragen_tasks.data.questions.reading import read_questions
from ragen_tasks.episode import StopReason
from ragen_tasks.errors import InputError
from ragen_tasks.harness import register
from support import read_rows, write_rows
from support.chat_server import serve
from support.rated import FILM, QUESTION, RIGHT, WRONG, play
from verl_ext.difficulty import Verdict, add_command, verdict

DEEP, SHALLOW, MISS = (FILM, FILM, RIGHT), (FILM, RIGHT), (WRONG,)


def attempts(*scripts, instance=QUESTION):
    return [play(*script, instance=instance)[0] for script in scripts]


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        ([DEEP] + [MISS] * 9, Verdict.KEPT),
        ([DEEP] * 4 + [MISS] * 6, Verdict.KEPT),
        ([DEEP] * 5 + [MISS] * 5, Verdict.OFTEN_SOLVED),
        ([MISS] * 10, Verdict.NEVER_SOLVED),
        ([DEEP, SHALLOW] + [MISS] * 8, Verdict.SHALLOW),
        ([DEEP, MISS], Verdict.UNTRIED),
    ],
)
def test_the_papers_three_conditions(scripts, expected):
    assert verdict(attempts(*scripts)) is expected


def test_a_failed_episode_is_no_attempt():
    failed, _ = play(FILM)
    failed.stop_reason = StopReason.FAILED
    assert verdict([*attempts(DEEP, DEEP, MISS), failed, failed]) is Verdict.OFTEN_SOLVED


def command(*arguments):
    parser = argparse.ArgumentParser()
    add_command(parser.add_subparsers())
    args = parser.parse_args(["filter", *map(str, arguments)])
    args.run(args)


def test_it_filters_a_question_file_by_what_lm_eval_logged(tmp_path, capsys):
    successes = {"hard": 2, "easy": 5, "hopeless": 0, "shallow": 2}
    rows = [{"id": name, "question": f"Is it {name}?", "answers": ["Tromvik"]} for name in successes]
    questions, corpus = write_rows(tmp_path / "q.jsonl", rows), write_rows(tmp_path / "c.jsonl", [{"text": "harbour"}])

    def policy(body):
        [name] = [name for name in successes if f"Is it {name}?" in body["messages"][0]["content"]]
        if len(body["messages"]) < (3 if name == "shallow" else 5):
            return FILM
        successes[name] -= 1
        return RIGHT if successes[name] >= 0 else WRONG

    register()
    settings = {"rollouts": 10, "temperature": 0.7, "env": {"questions": str(questions), "corpus": str(corpus)}}
    tracker = EvaluationTracker(output_path=str(tmp_path / "attempts"))
    with serve(policy) as server, patch("lm_eval.evaluator.add_env_info"):
        results = lm_eval.simple_evaluate(
            model="local-chat-completions",
            model_args=f"base_url={server.url},model=m",
            tasks=["agentic_rag_hotpotqa"],
            task_manager=TaskManager(include_defaults=False, metadata={"ragen": settings}),
            evaluation_tracker=tracker,
        )
    logged = results.pop("samples")
    tracker.save_results_aggregated(results, logged)
    tracker.save_results_samples("agentic_rag_hotpotqa", logged["agentic_rag_hotpotqa"])

    command(questions, *tmp_path.glob("attempts/*/samples_*.jsonl"), "--out", tmp_path / "hard.jsonl")
    assert read_questions(tmp_path / "hard.jsonl") == rows[:1]
    assert "1 kept, 1 never solved, 1 solved half the time or more, 1 solved with at most" in capsys.readouterr().out


def samples(path, *transcripts):
    texts = [transcript.model_dump_json() for transcript in transcripts]
    # Padding between ranks repeats an entry of `resps`.
    return write_rows(path, [{"resps": [[text, text] for text in texts], "filtered_resps": texts}])


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    row = {key: QUESTION[key] for key in ("id", "question", "answers")}
    questions, out = write_rows(tmp_path / "q.jsonl", [row]), tmp_path / "out.jsonl"
    good = samples(tmp_path / "good.jsonl", *attempts(DEEP, MISS, MISS))
    for arguments, message in [
        ((write_rows(tmp_path / "other.jsonl", [{**row, "question": "Why?"}]), good, "-o", out), "another question"),
        ((questions, questions, "-o", out), r"q\.jsonl, line 1 holds no episodes"),
        ((questions, samples(tmp_path / "one.jsonl", *attempts(DEEP)), "-o", out), '1 with fewer.*"rollouts": 10'),
        ((questions, good, "-o", questions), "Give --out a new file"),
    ]:
        with pytest.raises(InputError, match=message):
            command(*arguments)
    assert not out.exists() and read_rows(questions) == [row]


def test_two_searches_in_one_turn_are_two():
    solved, *others = attempts(SHALLOW, MISS, MISS)
    solved.amend(0, actions=solved.turns[0].actions * 2)
    assert verdict([solved, *others]) is Verdict.KEPT
