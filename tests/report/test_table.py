import csv
import json
import re

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.episode.instances import instance_hash
from ragen_tasks.report.published import PAPERS
from ragen_tasks.report.typesetting import Table
from ragen_tasks.spec import load_task
from support import ROOT
from support.saved_runs import command, lines_of, save_run, with_results


@pytest.fixture
def table(capsys):
    """The cells of each row by its label, and the lines below."""

    def run(*words):
        assert command("table", *words) == 0
        grid, _, below = capsys.readouterr().out.partition("\n\n")
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in grid.splitlines()]
        return {label: cells for label, *cells in rows}, below

    return run


def questions(path, metric, **scores):
    """Two or more questions of each task, with these scores."""
    rows = [(task, number, score) for task, own in scores.items() for number, score in enumerate(own)]
    return lines_of(path, *({"task": task, "instance": str(n), "metrics": {metric: score}} for task, n, score in rows))


def test_runs_side_by_side_with_unequal_rollouts_and_errors(table, tmp_path):
    before = with_results(tmp_path / "before.jsonl", a="L", b="L", c="W", d="W")
    after = with_results(tmp_path / "after.jsonl", a="WW", b="WL", c="WF", d="FF")
    rows, below = table(before, after)
    assert rows["Task"] == ["before", "after", "Difference"]
    assert rows["own"] == ["50.0 ± 28.9", "83.3 ± 16.7", "+50.0 (-39.7 to +100.0)"]  # over a, b and c
    assert "3 of 8 episodes are left out" in below and "shares 3 instances" in below


def test_a_mean_weighs_tasks_alike_and_counts_are_no_percentages(table, tmp_path):
    before = questions(tmp_path / "before.jsonl", "searches", small=[1, 1], large=[2] * 18)
    after = questions(tmp_path / "after.jsonl", "searches", small=[7, 7], large=[4] * 18)
    rows, _ = table(before, after, "--metric", "searches")
    assert rows["large"][2].startswith("+2.000* (+2.000 to +2.000")
    assert [cell.split()[0] for cell in rows["Mean of 2 tasks"]] == ["1.500", "5.500", "+4.000"]
    assert list(table(before, "--metric", "searches", "--tasks", "small")[0])[2:] == ["small"]


def rules(path, **searches):
    """Tasks with the same two instances, and so many searches on each."""
    episodes = (
        {"task": task, "instance": key, "instance_hash": key, "prompt": task, "metrics": {"searches": count, "f1": 0.5}}
        for task, count in searches.items()
        for key in "ab"
    )
    return lines_of(path, *episodes)


def test_tasks_with_the_same_instances_are_paired_on_several_metrics(table, tmp_path):
    def policy(body):
        return "<search>mill</search>" if len(body["messages"]) == 1 else "<conclusion>No</conclusion>"

    tasks = "memory_qa_window,memory_qa_full,agentic_rag_mini"
    run = save_run(tmp_path / "run", policy, tasks, limit=2)
    rows, below = table(run, "--tasks", tasks, "--metric", "em,em_n2", "--metric", "response_length")
    assert rows["Task"] == ["em", "Difference", "em_n2", "Difference", "response_length", "Difference"]
    assert list(rows)[2:] == tasks.split(",") and "Differences are from memory_qa_window." in below
    assert rows["memory_qa_full"][1] == "+0.0 (-65.8 to +65.8)"
    assert rows["memory_qa_window"][1] == rows["agentic_rag_mini"][1] == ""


def test_what_each_row_is_compared_with(tmp_path, capsys):
    def against(*words):
        assert command("table", *words, "--metric", "searches,f1") == 0
        lines = capsys.readouterr().out.partition("\n\n")[0].splitlines()[2:]
        return [(cells[3].strip(), cells[5].strip()[:2]) for cells in (line.split("|") for line in lines)]

    small, large = rules(tmp_path / "small.jsonl", mask=1, full=2), rules(tmp_path / "large.jsonl", mask=4, full=9)
    fold = rules(tmp_path / "fold.jsonl", fold=7)
    assert against(small, large, fold) == [("", ""), ("small", "+3"), ("", ""), ("small", "+7"), ("mask, small", "+6")]
    by_baseline = [("full", "-1"), ("full", "-5"), ("", ""), ("small", "+7"), ("full, small", "+5")]
    assert against(small, large, fold, "--baseline", "full") == by_baseline


@pytest.mark.parametrize(
    ("first", "second", "is_paired"),
    [
        ({"instance_hash": "x"}, {"instance_hash": "y"}, False),
        ({"instance_hash": "x"}, {"instance_hash": "x", "prompt": "Other rules."}, True),
        ({"instance_hash": "x"}, {}, True),
        ({}, {"prompt": "Another board."}, False),
        ({}, {"task": "other"}, False),
    ],
)
def test_an_id_alone_pairs_nothing(table, tmp_path, first, second, is_paired):
    runs = (lines_of(tmp_path / f"{n}.jsonl", {"instance": "1", **own}) for n, own in enumerate([first, second]))
    assert any(cell.startswith("+") for cells in table(*runs)[0].values() for cell in cells) == is_paired


def test_a_seed_is_the_same_instance_only_in_the_same_game():
    def hashed(name, **settings):
        task = load_task(ROOT / f"examples/tasks/{name}.yaml", **settings)
        instance = {"id": "0", "seed": 0}
        known = task.episode(instance).transcript.instance_hash
        assert known == instance_hash(instance, task.spec.model_dump(mode="json"))  # as an older results file gives it
        return known

    assert hashed("blackjack") == hashed("blackjack", memory="rewrite", max_turns=3)
    assert len({hashed("blackjack"), hashed("blackjack", env={"natural": True}), hashed("guess_number")}) == 3


def test_latex(tmp_path, capsys):
    run = rules(tmp_path / "run.jsonl", **{"100%_full": 1200, "[a] & \\b": 200})
    assert command("table", run, "--metric", "searches,f1", "--latex") == 0
    assert [line.strip() for line in capsys.readouterr().out.splitlines() if line.endswith(r"\\")][1:] == [
        r"100\%\_full & $1{,}200 \pm 0.000$ &  & $50.0 \pm 0.0$ &  \\",
        r"{[}a{]} \& \textbackslash{}b & $200 \pm 0.000$ & $-1{,}000 \;[-2{,}886, +886]$ & $50.0 \pm 0.0$ "
        r"& $+0.0 \;[-65.8, +65.8]$ \\",
    ]


@given(st.text("\\&%$#_{}~^<>|[]*`- a\n\r\x1b"))
def test_no_name_changes_a_tables_structure(name):
    def structure(text):
        table = Table([[text, "x"], [text, text]], [f"a{text}"])
        plain = r"\\[&%$#_{}]|\\text\w+\{\}|\{[][*]\}|-\{\}|[- a]"
        return re.sub(plain, "", table.latex()), re.findall(r"(?<!\\)\||\n", table._replace(caption=[]).markdown())

    assert structure(name) == structure("a")


def test_the_papers_table_from_tasks_or_from_a_mixed_file(table, tmp_path):
    names = ["2wiki", "hotpotqa", "bamboogle", "frames", "musique", "nq", "triviaqa"]
    scores = {f"agentic_rag_{name}": [n / 10, n / 10 + 0.2] for n, name in enumerate(names)}
    ours = questions(tmp_path / "ours.jsonl", "f1", **scores)
    part = questions(tmp_path / "part.jsonl", "f1", agentic_rag_nq=[0, 0])
    rows, _ = table(ours, part, "--published", "agentic_rag_paper")
    assert rows["ours"] == ["10.0", "20.0", "30.0", "40.0", "50.0", "60.0", "70.0", "40.0"]
    assert (rows["part"], rows["minus ours"][5]) == (["-"] * 5 + ["0.0", "-", "-"], "-60.0")
    assert rows["Published: 3B, AgenticRAG-R1"][-1] == "33.55"

    sources = [("nq", 1), ("nq", 0), ("2wikimultihopqa", 1)]
    mixed = [{"instance": str(n), "metrics": {"em": em, f"em/{name}": em}} for n, (name, em) in enumerate(sources)]
    lines_of(tmp_path / "mixed.jsonl", *mixed)
    assert table(tmp_path / "mixed.jsonl", "--published", "search_r1")[0]["mixed"][:5] == ["50.0", *"---", "100.0"]
    assert table(tmp_path / "mixed.jsonl", "--metric", "em")[0]["own: mean of data sets"] == ["75.0"]


@pytest.mark.parametrize("paper", PAPERS.values())
def test_published_rows_average_to_their_means(paper):
    for *cells, mean in paper.rows.values():
        assert len(cells) == len(paper.data_sets)
        assert sum(map(float, cells)) / len(cells) == pytest.approx(float(mean), abs=0.06)


def test_a_training_run_counts_by_its_last_validation_and_all_steps_are_written(table, tmp_path):
    with_results(tmp_path / "grpo" / "validation_2.jsonl", a="L")
    with_results(tmp_path / "grpo" / "validation_10.jsonl", a="WF")
    turns = [{"process_rewards": {"retrieval": 0.5}}, {"reward": -1}]
    episode = {"instance": "007", "turns": turns, "training": {"kept": True, "advantages": [0.25, -2]}}
    lines_of(tmp_path / "grpo" / "train_11.jsonl", episode)
    files = ("--episodes", tmp_path / "episodes.parquet", "--turns", tmp_path / "turns.csv")
    assert table(tmp_path / "grpo", *files)[0]["Task"] == ["grpo, validation at step 10"]
    episodes, turns = pd.read_parquet(files[1]), pd.read_csv(files[3])
    assert json.loads(
        episodes[["step", "instance", "success", "return", "kept_in_training"]].to_json(orient="values")
    ) == [
        [11, "007", False, -1, True],
        [2, "a", False, 0, None],
        [10, "a", True, 0, None],
        [10, "a", None, None, None],
    ]
    figures = turns[["turn", "reward", "advantage", "process_rewards.retrieval"]].fillna(9)
    assert figures.values.tolist()[:2] == [[1, 0, 0.25, 0.5], [2, -1, -2, 9]]


def test_a_models_text_stays_text(tmp_path, capsys):
    formulas = ["=1+1", " +1", "-2+3", "@SUM(A1)", "\t=1", "\r\n=1"]
    plain = ['a "quote", a\nline and 字', "a" * 40_000]
    run = lines_of(tmp_path / "run.jsonl", {"instance": "1", "turns": [{"reply": text} for text in formulas + plain]})
    for name in ("turns.csv", "turns.parquet"):
        assert command("table", run, "--turns", tmp_path / name) == 0
    assert "1 cells are truncated" in capsys.readouterr().err
    assert list(pd.read_parquet(tmp_path / "turns.parquet")["reply"]) == formulas + plain
    with (tmp_path / "turns.csv").open(encoding="utf-8-sig", newline="") as file:
        replies = [row["reply"] for row in csv.DictReader(file)]
    assert replies == [*(f"'{text}" for text in formulas), plain[0], "a" * 32_000]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--metric", "f2"], "no run has 'f2'"),
        (["--baseline", "nq"], "--baseline: no run has 'nq'"),
        (["--published", "search_r1", "--baseline", "my_nq"], "Remove --baseline"),
        (["--tasks", "nq"], "no run has 'nq'"),
        (["--published", "search_r1"], "has no em on any of NQ"),
        (["--published", "agentic_rag_paper"], "has NQ twice, in my_nq and your_nq"),
        (["--turns", "turns.xlsx"], "must end in .csv or .parquet"),
        (["--turns", "mine.csv"], "mine.csv exists"),
        (["--turns", "new.csv", "--episodes", "new.csv"], "the same file"),
    ],
)
def test_slips_are_named(tmp_path, monkeypatch, capsys, options, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.csv").write_text("Mine")
    assert command("table", questions(tmp_path / "run.jsonl", "f1", my_nq=[1], your_nq=[1]), *options) == 2
    assert reason in capsys.readouterr().err and (tmp_path / "mine.csv").read_text() == "Mine"
