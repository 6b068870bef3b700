"""The jobs that bring a person to a report, in headless Chromium."""

from pathlib import Path

import pytest

from ragen_tasks.spec import load_spec, load_task
from support import read_rows
from support.own_code import played
from support.pages import drawn, is_in_view, open_episode, open_report, texts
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


def test_training_runs_show_credit_and_fit_a_phone(page, tmp_path):
    for run in ("grpo", "ppo"):
        for step in (0, 10):
            episodes = ({"instance": "7", "task": f"a_task_with_a_long_name_{n}"} for n in range(4))
            lines_of(tmp_path / run / f"validation_{step}.jsonl", *episodes)
    same_id = {"instance": "7", "task": "a_task_with_a_long_name_3"}
    kept, rejected = {"kept": True, "advantages": [0.5, -1.25]}, {"kept": False, "reason": "it ranked last"}
    batch = [same_id | {"training": rejected}, same_id | {"rollout": 1, "training": kept}]
    lines_of(tmp_path / "grpo" / "train_5.jsonl", *batch)
    page.set_viewport_size({"width": 375, "height": 667})
    open_report(page, tmp_path, tmp_path / "grpo", tmp_path / "ppo", at=f"task={same_id['task']}")
    assert is_in_view(page, "nav [aria-current]") and page.evaluate("document.documentElement.scrollWidth") == 375

    page.select_option("#run-a", "ppo, validation at step 10")
    assert texts(page, "#runs .run-a .name") == ["ppo, validation at step 10"]
    page.select_option("#run-a", "grpo, train at step 5")
    page.select_option("#run-b", "ppo, validation at step 10")
    assert texts(page, ".player .training") == ["not kept"]  # and the validation instance 7 is not beside it
    assert "not kept for the update: it ranked last." in texts(page, ".player .verdict")[0]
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
    goal = next(goal for goal in task.instances("validation") if len(goal["options"]) > 1)
    episode = task.start(goal)
    chosen = [f"click[{value}]" for value in goal["options"].values()]
    for action in task.plan(episode.environment, goal):
        if action != chosen[0]:
            episode.step(f"<answer>{action}</answer>")
    open_episode(page, tmp_path, episode.transcript)
    name, value = next(iter(goal["options"].items()))
    assert texts(page, ".outcome, .missed td") == ["Wrong purchase", f"\N{BALLOT X} option {name}", value, ""]
    checks, reward = len(episode.transcript.checks) - 1, episode.transcript.metrics["reward"]
    assert texts(page, ".formula")[0].endswith(f"{checks - 1}/{checks} = {round(reward, 3)}.")
    assert set(goal["attributes"]) < set(texts(page, ".met td"))


def test_a_steps_address_outlasts_the_runs_next_validation(page, tmp_path):
    with_results(tmp_path / "grpo" / "validation_0.jsonl", a="L", b="L")
    with_results(tmp_path / "grpo" / "validation_5.jsonl", a="W", b="L")
    open_report(page, tmp_path, tmp_path / "grpo")
    drawn(page, ".run-a .steps a >> nth=2").click()
    before, address = texts(page, ".player .name, .outcome"), page.url.partition("#")[2]
    with_results(tmp_path / "grpo" / "validation_10.jsonl", b="W", a="L")
    page.goto("about:blank")
    open_report(page, tmp_path, tmp_path / "grpo", at=address)
    assert texts(page, ".player .name, .outcome") == before


def test_an_instance_that_shares_only_its_id_is_not_shown_beside(page, tmp_path):
    def run(name, *hashes):
        return lines_of(tmp_path / name, *({"instance": str(n), "instance_hash": own} for n, own in enumerate(hashes)))

    open_report(page, tmp_path, run("1.jsonl", "x", "y"), run("2.jsonl", "other", "y"))
    assert "over 1 instance," in texts(page, "#difference")[0] and len(texts(page, ".player")) == 1
    page.keyboard.press("j")
    page.wait_for_selector(".player.run-b")


@pytest.mark.parametrize("width", [375, 1280])
def test_in_an_episode_of_100_turns_the_step_and_its_context_stay_in_view(page, tmp_path, width):
    task = load_task("agentic_rag_mini", memory="window", history=2, max_turns=100, env={"top_k": 1})
    page.set_viewport_size({"width": width, "height": 667})
    open_episode(page, tmp_path, played(task, [f"<search>mill {n}</search>" for n in range(1, 101)]), at="step=60")
    for step in (60, 61, 62):
        assert texts(page, ".steps [aria-current], .answer") == [f"{step} · search", f"mill {step}"]
        assert all(is_in_view(page, part) for part in (".steps [aria-current]", ".stack .leaving", ".stack .kept"))
        assert texts(page, ".gone summary") == [f"Turns 1 to {step - 3} have left the context"]
        page.keyboard.press("ArrowRight")


def test_focus_is_not_hidden_under_the_tasks(page, two, tmp_path):
    page.set_viewport_size({"width": 1200, "height": 400})
    open_report(page, tmp_path, *two)
    drawn(page, "#outcome").evaluate("own => scrollTo(0, own.getBoundingClientRect().top + scrollY - 5)")
    page.focus("#outcome")
    assert page.locator("#outcome").bounding_box()["y"] >= page.locator("nav").bounding_box()["height"]


@pytest.mark.parametrize(("wins", "instances"), [(33, 48), (1, 16), (1373, 2000), (3, 2000)])
def test_a_score_is_rounded_everywhere_as_python_rounds_it(page, tmp_path, wins, instances):
    episodes = ({"instance": str(n), "success": n < wins, "turns": []} for n in range(instances))
    open_report(page, tmp_path, lines_of(tmp_path / "run.jsonl", *episodes))
    shown = texts(page, "#runs .score")[0], texts(page, "#outcomes .bars small")[0].partition("%")[0]
    assert shown == (f"{100 * (wins / instances):.1f}",) * 2


SEARCH, OTHER = "<search>mill</search>", "<search>dam</search>"


@pytest.mark.parametrize(
    ("settings", "replies", "step", "edits"),
    [
        ({"memory": "mask", "history": 1}, [SEARCH, OTHER, SEARCH], 2, ["1 result replaced"]),
        ({"memory": "fold"}, [OTHER, "<branch>Mill</branch>", SEARCH, "<return>Found</return>"], 4, ["2 turns popped"]),
        ({"memory": "compact", "memory_args": {"reserve": 10**5}}, [SEARCH, "<summary>Found"], 2, ["1 turn popped"]),
    ],
)
def test_the_stack_is_the_context_under_each_rule(page, tmp_path, settings, replies, step, edits):
    transcript = played(load_task("agentic_rag_mini", **settings), [*replies, "<conclusion>Oslo</conclusion>"])
    open_episode(page, tmp_path, transcript)
    for number, turn in enumerate(transcript.turns):
        context = [message["content"] for message in transcript.context(number)[1:]]
        assert texts(page, ".stack li:is(.kept, .leaving) pre") == context
        assert ("the memory rule asks for a summary" in texts(page, ".edit")) == bool(turn.asks)
        if number + 1 == step:
            assert texts(page, ".edit") == edits
            assert texts(page, "h4:has-text('It chose'), .answer") == [
                f"It chose {turn.actions[0]}",
                turn.note or "dam",
            ]
        page.keyboard.press("ArrowRight")


def test_a_running_text_whose_pop_takes_only_a_result(page, tmp_path):
    replies = ["<Search>mill</Search>", "<Summary>Found.</Summary>", "<Conclusion>Oslo</Conclusion>"]
    transcript = played(load_task("agentic_rag_mini", format="agentic_rag_r1", pop_rule="paper"), replies)
    open_episode(page, tmp_path, transcript, at="step=2")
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
        assert (
            is_in_view(page, ".steps [aria-current]") and page.evaluate("document.documentElement.scrollWidth") == 375
        )
        page.keyboard.press("j")
