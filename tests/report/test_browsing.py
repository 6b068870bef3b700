"""The jobs that bring a person to a report, in headless Chromium."""

from pathlib import Path

import pytest

from ragen_tasks.episode.agent.tree import CallTree
from ragen_tasks.report.runs import read_runs
from ragen_tasks.results.marks import episode_signs
from ragen_tasks.spec import load_spec, load_task
from support import read_rows
from support.own_code import played
from support.pages import drawn, is_in_view, open_report, texts
from support.saved_runs import lines_of, save_run, with_results

FACES = "\N{GRINNING FACE}" * 300  # JavaScript counts each as two


@pytest.fixture
def two(tmp_path):
    """Rollout 0 misleads on every instance."""
    first = with_results(tmp_path / "many.jsonl", a="LWWW", b="WLLL", c="LLLL", d="FWLF", e="WWWW", f="LLLW")
    return first, with_results(tmp_path / "few.jsonl", a="LL", b="LW", c="LW", d="FW", e="FF", f="WW")


def rows(page):
    return [text.replace(" \N{MIDDLE DOT} ", "") for text in texts(page, ".row > :first-child")]


def test_runs_are_compared_by_instance_whatever_their_rollouts(page, two, tmp_path):
    open_report(page, tmp_path, *two)
    for versus, expected, outcomes in [
        ("a", ["a1", "a2", "a3"], ["Solved", "Lost"]),
        ("b", ["c0", "c1", "c2", "c3"], ["Lost", "Solved"]),
        ("b-more", ["b1", "b2", "b3", "c0", "c1", "c2", "c3", "d2", "f0", "f1", "f2"], ["Lost", "Solved"]),
    ]:
        page.select_option("#versus", versus)
        assert (rows(page), texts(page, ".outcome")) == (expected, outcomes)
    assert texts(page, ".rollouts small") == ["Solved in 1 of 4 rollouts", "Solved in 1 of 2 rollouts"]
    page.click(".player.run-b .rollouts a >> nth=0")
    assert texts(page, ".player h3") == ["Instance b, rollout 1", "Instance b, rollout 0"]


def test_infrastructure_errors_leave_one_success_figure(page, two, tmp_path):
    open_report(page, tmp_path, two[0])
    success = f"{100 * (3 / 4 + 1 / 4 + 0 + 1 / 2 + 1 + 1 / 4) / 6:.1f}"
    assert texts(page, "#runs td.number") == [success, "6", "22"]
    assert [text.split(" \N{MIDDLE DOT} ") for text in texts(page, "#outcomes .bars small")] == [
        [f"{success}%", "10"],
        ["54.2%", "12"],
        ["left out", "2"],
    ]


def test_back_forward_and_shared_addresses(page, two, tmp_path):
    page.set_viewport_size({"width": 1200, "height": 500})
    open_report(page, tmp_path, *two)
    drawn(page, "#outcomes a:has-text('Lost')").click()
    assert is_in_view(page, "#count")
    page.click(".row >> nth=2")
    page.keyboard.press("ArrowRight")

    def on_view():
        return texts(page, ".player.run-a h3, .player.run-a .steps [aria-current]"), page.input_value("#outcome")

    last, address = on_view(), page.url
    assert last[0][1] == "Turn 2"
    for _ in range(3):
        page.go_back()
    assert on_view() == (["Instance a, rollout 0", "Turn 1"], "")
    for _ in range(3):
        page.go_forward()
    assert on_view() == last
    page.goto("about:blank")
    page.goto(address)
    assert on_view() == last and is_in_view(page, ".steps [aria-current]")


@pytest.mark.parametrize("asked", ["task=gone", "a=gone", "episode=999", "episode=1&step=9", "outcome=gone"])
def test_what_an_address_names_in_vain_is_said_and_no_episode_stands_in(page, two, tmp_path, asked):
    open_report(page, tmp_path, *two, at=asked)
    assert asked.rpartition("=")[2] in texts(page, "#notice")[0] and texts(page, ".player") == []
    page.click(".row >> nth=1")
    assert (texts(page, "#notice"), len(texts(page, ".player"))) == ([""], 2)


def test_by_keyboard(page, two, tmp_path):
    open_report(page, tmp_path, *two)
    drawn(page, "#outcome").focus()
    page.keyboard.press("ArrowRight")
    assert (page.input_value("#outcome"), texts(page, ".run-a .steps [aria-current]")) == ("", ["Turn 2"])
    for selector in (".row >> nth=3", ".run-a .steps a >> nth=2", "[aria-label='Next page']", "#outcomes a >> nth=1"):
        drawn(page, selector).focus()
        page.keyboard.press("Enter")
        assert drawn(page, selector).evaluate("control => control === document.activeElement")


def test_training_runs_keep_their_colours_show_credit_and_fit_a_phone(page, tmp_path):
    for run in ("grpo", "ppo"):
        for step in (0, 10):
            episodes = ({"instance": "7", "task": f"a_task_with_a_long_name_{n}"} for n in range(4))
            lines_of(tmp_path / run / f"validation_{step}.jsonl", *episodes)
    same_id = {"instance": "7", "task": "a_task_with_a_long_name_3"}
    kept, rejected = {"kept": True, "advantages": [0.5, -1.25]}, {"kept": False, "advantages": []}
    batch = [same_id | {"training": rejected}, same_id | {"rollout": 1, "training": kept}]
    lines_of(tmp_path / "grpo" / "train_5.jsonl", *batch)
    page.set_viewport_size({"width": 375, "height": 667})
    open_report(page, tmp_path, tmp_path / "grpo", tmp_path / "ppo", at=f"task={same_id['task']}")
    assert is_in_view(page, "nav [aria-current]") and page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.locator(".curve text").first.bounding_box()["height"] >= 11

    page.select_option("#run-a", "ppo, validation at step 10")
    assert texts(page, "#runs .run-a .name, .key .run-a") == ["ppo", "ppo, validation at step 10"]
    page.select_option("#run-a", "grpo, train at step 5")
    page.select_option("#run-b", "ppo, validation at step 10")
    assert texts(page, ".player .training") == ["not kept"]  # and the validation instance 7 is not beside it
    page.select_option("#kept", "Kept")
    assert texts(page, ".steps small, .advantage") == [" +0.5", " \N{MINUS SIGN}1.25", "advantage +0.5"]


def test_the_exact_context_is_the_request_that_the_server_got(page, tmp_path):
    requests = []

    def policy(body):
        requests.append(body["messages"])
        action = "<summary>Far.</summary>" if len(requests) == 3 else "<search>ferry</search>"
        return f"<think>{FACES} {len(requests)} {'x' * 200}</think>{action}"

    run = save_run(tmp_path / "run", policy, "agentic_rag_mini", {"max_turns": 4}, limit=1, system_instruction="Hi.")
    open_report(page, tmp_path, run)
    drawn(page, "summary:has-text('The exact context')").click()
    for number, messages in enumerate(requests, start=1):
        assert texts(page, "[open] .messages li > *") == [
            text for one in messages for text in (one["role"], one["content"])
        ]
        assert texts(page, ".reasoning") == [f"{FACES} {number} {'x' * 200}"]
        page.keyboard.press("ArrowRight")


def test_a_wrong_purchase_says_what_was_missed(page, tmp_path):
    task = load_spec("ragen_webshop_mini").open()
    goal = next(goal for goal in task.instances("validation") if goal["options"])
    episode = task.start(goal)
    chosen = [f"click[{value}]" for value in goal["options"].values()]
    for action in task.plan(episode.environment, goal):
        if action != chosen[0]:
            episode.step(f"<answer>{action}</answer>")
    (tmp_path / "shop.jsonl").write_text(episode.transcript.model_dump_json())
    open_report(page, tmp_path, tmp_path / "shop.jsonl")
    name, value = next(iter(goal["options"].items()))
    assert texts(page, ".outcome, .missed td")[:3] == ["Wrong purchase", f"\N{BALLOT X} option {name}", value]
    assert set(goal["attributes"]) < set(texts(page, ".met td"))


def test_score_is_plotted_against_tokens(page, tmp_path):
    def run(name, success, tokens):
        turns = [{"prompt_tokens": tokens, "reply_tokens": 10}] * 2
        return lines_of(tmp_path / f"{name}.jsonl", {"instance": "1", "success": success, "turns": turns})

    open_report(page, tmp_path, run("short", True, 90), run("long", False, 390))
    drawn(page, "#cost summary").click()
    assert texts(page, "#cost td.number") == ["100.0", "100", "180", "0.0", "400", "780"]
    short, long = (page.locator(".scatter circle").nth(n).bounding_box() for n in range(2))
    assert short["x"] < long["x"] and short["y"] < long["y"]


def test_an_agents_calls_are_drawn_as_a_tree(page, tmp_path):
    def said(role, text):
        return {"role": role, "content": text}

    task, plan, tree = said("user", "Task"), said("assistant", "Plan"), CallTree()
    contexts = [[task], [said("user", "Helper")], [task, said("user", "Aside")], [task, plan, said("user", "Go on")]]
    calls = [tree.add(context, [{"name": "search"}], plan) for context in contexts]
    turns = [{"agent_call": call.model_dump(), "actions": [], "prompt_tokens": 9 - n} for n, call in enumerate(calls)]
    turns[3]["calls"] = [{"name": "search", "arguments": {"query": "mill"}}]
    run = lines_of(tmp_path / "run.jsonl", {"instance": "1", "turns": turns})
    open_report(page, tmp_path, run)
    assert texts(page, ".tree > ol > li > :is(a, small)") == [
        *("1 reply", "a new context", "4 search", "continues 1"),
        *("2 reply", "a new context"),
    ]
    assert texts(page, ".tree li li > *") == ["3 reply", "shares 1 message with 1"]
    page.click(".tree a:has-text('4 search')")
    assert texts(page, ".messages pre, .calls") == [
        '{"name": "search"}',
        "Task",
        "Plan",
        "Go on",
        'search {"query": "mill"}',
    ]
    [transcript] = read_runs([run])[0].tasks["own"].transcripts
    assert episode_signs(transcript, 400)["shrinking"] == 0  # its contexts need not grow


def test_a_running_text_whose_pop_takes_only_a_result(page, tmp_path):
    replies = ["<Search>mill</Search>", "<Summary>Found.</Summary>", "<Conclusion>Oslo</Conclusion>"]
    transcript = played(load_task("agentic_rag_mini", format="agentic_rag_r1", pop_rule="paper"), replies)
    (tmp_path / "run.jsonl").write_text(transcript.model_dump_json())
    open_report(page, tmp_path, tmp_path / "run.jsonl", at="step=2")
    assert "Tromvik" in texts(page, ".stack")[0] and texts(page, ".answer") == ["Found."]
    page.keyboard.press("ArrowRight")
    assert "Tromvik" not in texts(page, ".stack")[0] and texts(page, ".emptied") == ["result popped at step 2"]
    assert "".join(texts(page, ".messages pre")) == "".join(one["content"] for one in transcript.context(2))


def test_two_episodes_of_a_real_training_run_on_a_phone_and_by_keyboard(page, tmp_path):
    """A tiny model's, as the trainer saved them."""
    path = Path(__file__).parent / "training" / "train_000008.jsonl"
    page.set_viewport_size({"width": 375, "height": 667})
    open_report(page, tmp_path, path)
    for saved in read_rows(path):
        for advantage in saved["training"]["advantages"]:
            shown = texts(page, ".advantage")[0].split()[1].replace("\N{MINUS SIGN}", "-")
            assert float(shown) == pytest.approx(advantage, abs=5e-4)
            page.keyboard.press("ArrowRight")
        assert texts(page, ".training, .checks td:nth-child(2)") == ["kept", saved["checks"][0]["wanted"]]
        assert texts(page, ".question") == [saved["prompt"]]
        assert is_in_view(page, ".player h3") and page.evaluate("document.documentElement.scrollWidth") == 375
        page.keyboard.press("j")
