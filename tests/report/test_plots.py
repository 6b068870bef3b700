"""The plots of memory rules and of training runs."""

import itertools
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ragen_tasks.errors import InputError
from ragen_tasks.report.plots import BOTTOM, LEFT, RIGHT, TOP, Axis, Plot, Point, Series
from ragen_tasks.report.runs import read_runs
from ragen_tasks.report.viewer import cards_of
from ragen_tasks.results.steps import STEPS_FILE, Step, append_step, read_steps
from support.pages import drawn, open_report, texts
from support.saved_runs import SCRIPT, command, lines_of, save_run, with_results

SIZES = (16, 2, 4, 8)


def rule(task, tokens, solves_up_to, hashed="qa", **fields):
    """Two instances of each size."""
    turns = [{"prompt_tokens": tokens, "reply_tokens": tokens and 10}] * 2
    for size, copy in itertools.product(SIZES, "ab"):
        key, figures = f"{size}{copy}", {"success": size <= solves_up_to, "turns": turns, **fields}
        yield {"task": task, "instance": key, "instance_hash": hashed + key, "grade": f"n{size}", **figures}


def found(svg, name):
    return [one for one in ElementTree.fromstring(svg).iter() if one.get("class") == name]


def test_rules_on_the_same_instances_are_plotted_and_saved(page, tmp_path):
    rules = [*rule("full", 900, 2, uncached_input_tokens=950), *rule(SCRIPT, 200, 8, uncached_input_tokens=400)]
    run = lines_of(tmp_path / "run.jsonl", *rules, *rule("shop", 5000, 16, hashed="other"))
    assert command("report", run, "--out", tmp_path / "report.html", "--svg", tmp_path / "plots") == 0
    names = ["input_tokens", "peak_context_tokens", "questions", "uncached_input_tokens"]
    assert sorted(path.name for path in (tmp_path / "plots").iterdir()) == [f"full-{name}.svg" for name in names]
    [card] = cards_of(read_runs([run]))
    assert card.rows[1][3:] == ["8", "25.0", "7.1 to 59.1", "910", "1,800", "950"]
    assert [(point.x, point.y) for point in card.plots[-1].series[1].points] == [(2, 100), (4, 100), (8, 100), (16, 0)]

    page.goto((tmp_path / "report.html").as_uri())
    assert texts(page, "#levels .bars > span") == ["n2", "n4", "n8", "n16"]
    page.click(".figures summary")
    full, other = (page.locator("figure .point").nth(n).bounding_box() for n in range(2))
    assert other["x"] < full["x"] and other["y"] < full["y"]
    assert texts(page, "figure >> nth=-1 >> .x text")[:4] == ["2", "4", "8", "16"]
    with page.expect_download() as saving:
        page.click("text=Save SVG")
    for path in (Path(saving.value.path()), tmp_path / "plots/full-peak_context_tokens.svg"):
        svg = path.read_text(encoding="utf-8")
        assert [label.text[:12] for label in found(svg, "label")] == ["full", SCRIPT[:12]]
        assert (
            len(found(svg, "intervals"))
            == len({point.get("d").partition("m")[2] for point in found(svg, "point")})
            == 2
        )
    page.click("nav a:text-is('shop')")
    assert not drawn(page, ".figures").is_visible()


def test_without_token_counts_all_runs_are_estimated(tmp_path):
    counted = lines_of(tmp_path / "counted.jsonl", *rule("qa", 7, 2, prompt="x" * 400))
    [card] = cards_of(read_runs([counted, lines_of(tmp_path / "not.jsonl", *rule("qa", None, 2, prompt="x" * 4000))]))
    assert [row[0] + " " + row[-1] for row in card.rows] == [" Input tokens, estimated", "counted 200", "not 2,000"]


def test_svg_is_refused_where_nothing_is_plotted_or_a_file_is_in_the_way(tmp_path, capsys):
    one, two = (with_results(tmp_path / f"{name}.jsonl", a="W") for name in "12")
    (mine := tmp_path / "own-input_tokens.svg").write_text("Mine")
    options = ("--out", tmp_path / "report.html", "--svg", tmp_path)
    assert command("report", one, *options) == command("report", one, two, *options) == 2
    errors = capsys.readouterr().err
    assert "nothing is plotted" in errors and f"{mine} exists" in errors and mine.read_text() == "Mine"


NUMBERS = st.floats(-1e9, 1e9).map(lambda value: round(value, 6))


@settings(max_examples=40)
@given(st.lists(st.tuples(NUMBERS, NUMBERS, st.text(max_size=60)), min_size=1, max_size=12), st.booleans())
def test_any_points_lie_within_the_axes_and_no_label_covers_another(points, is_crowded):
    series = [Series(label, n, [Point(*((1, 0) if is_crowded else at))]) for n, (*at, label) in enumerate(points)]
    svg = Plot("p", Axis("x"), Axis("y"), series).svg()
    for point in found(svg, "point"):
        x, y = map(float, point.get("d")[1:].partition("m")[0].split())
        assert LEFT <= x <= RIGHT and TOP <= y <= BOTTOM
    places = [(label.get("x"), label.get("y")) for label in found(svg, "label") if label.text]
    assert len(set(places)) == len(places)


def training(folder, returns, **metrics):
    for step, value in enumerate(returns, start=1):
        logged = {"ext/reward": value, "ext/outcome_spread_fraction": float(step > 2), "ext/logprob_gap_max": 1e-6}
        logged |= {f"ext/{name}": own for name, own in metrics.items()}
        append_step(folder, Step(step=step, metrics=logged, warnings=[SCRIPT] * (step == 2)))
    return folder


def test_training_runs_share_plots_and_say_whether_they_learn(page, tmp_path):
    good = training(tmp_path / "good", [0, 0.2, 0.4, 0.6, 0.8, 1], token_entropy=1, grad_norm=math.nan)
    flat = training(tmp_path / "flat", [0] * 3, token_entropy=2, staleness=0.5)
    for folder, step, result in [(good, 0, "L"), (good, 6, "W"), (flat, 0, "L"), (flat, 3, "L")]:
        with_results(folder / f"transcripts/validation_{step}.jsonl", **dict.fromkeys("abcdefgh", result))
    with_results(good / "transcripts/train_4.jsonl", z="WL")
    page.set_viewport_size({"width": 375, "height": 667})
    open_report(page, tmp_path, good, flat)
    findings = texts(page, ".findings li")
    assert findings[0].startswith("good: Validation success rose from step 0 to 6: +100.0 points")
    assert "was 0.1 in the run's first third, and 0.9 in its last" in findings[0] and "not clearly" in findings[1]
    assert findings[2].startswith("good: In 2 of 6 steps") and findings[3] == f"good, step 2: {SCRIPT}"
    plots = {own.get_attribute("aria-label"): own for own in page.locator("figure svg").all()}
    assert plots["Token entropy against step"].locator(".label").all_text_contents() == ["good", "flat"]
    assert "Gradient norm against step" not in plots and "Largest gap, nats against step" in plots
    colours = [plots[f"{name} against step"].locator(".series").last for name in ("Staleness", "Training return")]
    assert len({own.get_attribute("fill") for own in colours}) == 1
    assert page.locator("figure text").first.bounding_box()["height"] >= 11
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    plots["Training return against step"].locator("a[href] path").click()
    page.wait_for_selector("h3:text-is('Instance z, rollout 0')")


def test_a_run_that_saved_no_episodes_has_its_plots(page, tmp_path):
    open_report(page, tmp_path, training(tmp_path / "stock", [0, 1]))
    assert page.locator("h2").all_text_contents() == ["Is it learning?", "If not, why?"]
    assert command("table", tmp_path / "stock") == 2


def test_a_resumed_run_replaces_its_steps_and_a_broken_line_costs_only_itself(tmp_path, caplog):
    training(tmp_path, [1, 2, 3, 4])
    with (tmp_path / STEPS_FILE).open("a") as file:
        file.write('{"step": 5, "metr\n')
    append_step(tmp_path, Step(step=3, metrics={"ext/reward": 9}))
    assert [step.metrics["ext/reward"] for step in read_steps(tmp_path)] == [1, 2, 9] and "line 5" in caplog.text
    (tmp_path / STEPS_FILE).write_text('{"format_version": 2, "step": 1, "metrics": {}}')
    with pytest.raises(InputError, match="later release"):
        read_steps(tmp_path)


def test_an_evaluation_is_labelled_by_rule_and_says_what_help_the_model_had(page, tmp_path):
    def policy(body):
        return "<conclusion>No</conclusion>"

    run = save_run(tmp_path / "run", policy, "memory_easy_full,memory_easy_fold", {"num_fewshot": 1}, limit=2)
    open_report(page, tmp_path, run)
    assert sorted(texts(page, "figure >> nth=0 >> .label")) == ["fold", "full"]
    assert drawn(page, "figure").first.is_visible() and "tokens of examples" in texts(page, ".aids")[0]
