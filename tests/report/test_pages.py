"""Both pages, in headless Chromium."""

import json
import shutil

import pytest

from ragen_tasks.report.runs import read_runs
from ragen_tasks.spec import load_spec
from support.pages import drawn, open_report, texts
from support.policies import world_solver
from support.saved_runs import API_KEY, SCRIPT, careless_player, command, lines_of, save_run
from support.shop import shopper

TASK = "ragen_sokoban_paper"
REPOSITORY = "http://127.0.0.1/agents"
NAME = "<img src=x onerror='window.hacked=1'> | [a](b)"

CONTRAST = """(element) => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => ((part / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((total, part, i) => total + part * [0.2126, 0.7152, 0.0722][i], 0.05);
  let opacity = 1;
  for (let own = element; own; own = own.parentElement) opacity *= getComputedStyle(own).opacity;
  const ground = getComputedStyle(element.closest(".card")).backgroundColor;
  return opacity * light(ground) / light(getComputedStyle(element).color);
}"""


def cells(page, name):
    """Where such a thing is on each drawn board, as "x y"."""
    places = """(boards, name) => boards.map((board) =>
        [...board.getElementsByClassName(name)].map((sprite) => sprite.parentNode.getAttribute("transform")))"""
    return [[place[10:-1] for place in board] for board in drawn(page, ".board").evaluate_all(places, name)]


def test_replies_show_as_text_and_the_page_holds_no_secret(page, careless_run, tmp_path):
    open_report(page, tmp_path, careless_run, at=f"task={TASK}")
    transcripts = read_runs([careless_run])[0].tasks[TASK].transcripts
    for selector, well_formed in ((".reasoning", True), (".reply", False)):
        index = max(i for i, one in enumerate(transcripts) if one.turns[0].well_formed == well_formed)
        page.goto(f"{(tmp_path / 'report.html').as_uri()}#task={TASK}&episode={index}")
        page.wait_for_selector(f"h3:text-is('Instance {transcripts[index].instance}, rollout 0')")
        assert texts(page, selector) == [SCRIPT]
        assert texts(page, "main img, main script") == []
    assert API_KEY not in page.content()


def test_scores_reasons_and_filters(page, careless_run, tmp_path):
    open_report(page, tmp_path, careless_run, at=f"task={TASK}")
    wins = sum(one.success for one in read_runs([careless_run])[0].tasks[TASK].transcripts)
    assert texts(page, "#runs td.number") == [f"{100 * wins / 256:.1f}", "19.0", "100.0", "256", "256"]
    assert sum(int(text.split()[-1]) for text in texts(page, "#levels .bars small")) == 256
    assert sum(int(text.split()[-1]) for text in texts(page, "#outcomes .bars small")) == 256

    page.click("#outcomes a:has-text('Solved')")
    assert texts(page, "#count") == [f"1\N{EN DASH}16 of {wins}"]
    assert set(texts(page, ".row > :last-child, .outcome")) == {"Solved"}
    page.select_option("#outcome", "Not solved")
    page.click("[aria-label='Next page']")
    assert texts(page, "#count") == [f"17\N{EN DASH}32 of {256 - wins}"]
    before = texts(page, ".player h3")
    page.reload()
    assert texts(page, ".player h3") == before
    page.fill("#find", "none such")
    assert texts(page, "#players") == ["No episode passes these filters."]


def test_two_runs_side_by_side(page, solver_run, careless_run, tmp_path):
    open_report(page, tmp_path, solver_run, careless_run, at=f"task={TASK}")
    losses = sum(not one.success for one in read_runs([careless_run])[0].tasks[TASK].transcripts)
    assert texts(page, "#difference b") == [f"+{100 * losses / 256:.1f} points"]
    assert cells(page, "you")[:2] == [["2 3"], ["1 3"]]  # the solver goes down and left, and pushes the box up
    page.select_option("#outcome", "Not solved")  # by either run
    assert texts(page, "#count")[0].endswith(f" of {losses}")
    page.select_option("#run-a", "tester")
    assert texts(page, "#difference b") == [f"\N{MINUS SIGN}{100 * losses / 256:.1f} points"]
    assert "solver is ahead" in texts(page, "#difference")[0]
    page.select_option("#versus", "b")
    assert texts(page, "#count")[0].endswith(f" of {losses}")
    first, second = texts(page, ".player h3")
    assert (first, texts(page, ".outcome")[1]) == (second, "Solved")


@pytest.mark.parametrize(
    ("task", "key", "marks"),
    [
        ("ragen_sokoban_vocab", "board", {"you": "@+", "box": "$*", "wall": "#"}),
        ("ragen_frozenlake_ragen2", "map", {"you": "S", "hole": "H", "goal": "G"}),
    ],
)
def test_boards_are_drawn_in_any_symbols_and_keys_move(page, tmp_path, task, key, marks):
    open_report(page, tmp_path, save_run(tmp_path / "run", careless_player, task, limit=2))
    page.keyboard.press("j")
    page.keyboard.press("ArrowLeft")
    rows = load_spec(task).open().instances("validation")[1][key]
    for name, own in marks.items():
        assert cells(page, name) == [
            [f"{x} {y}" for y, row in enumerate(rows) for x, mark in enumerate(row) if mark in own]
        ]


def test_a_shop_page_is_drawn(page, tmp_path):
    task = load_spec("ragen_webshop_mini").open()
    goals, catalogue = task.instances("validation"), task._shop.catalogue
    titles = {goal["asin"]: catalogue.product(catalogue.row(goal["asin"])).title for goal in goals}
    open_report(page, tmp_path, save_run(tmp_path / "run", shopper(goals, titles, 10), "ragen_webshop_mini", limit=1))
    assert set(texts(page, ".wish")) == {goals[0]["instruction"]}
    assert texts(page, ".product > span")[:2] == [goals[0]["asin"], titles[goals[0]["asin"]]]
    page.keyboard.press("ArrowRight")
    assert texts(page, ".result + .scene :is(.page b, .link.buy)") == [titles[goals[0]["asin"]], "Buy Now"]


def test_a_game_under_the_stack_shows_its_board_and_what_was_popped(page, tmp_path):
    def policy(body):
        return "<answer>Left</answer>" if len(body["messages"]) == 1 else "<summary>I went left.</summary>"

    open_report(page, tmp_path, save_run(tmp_path / "run", policy, "ragen_sokoban", {"memory": "stack"}, limit=1))
    drawn(page, ".steps a:has-text('2 · summary')").click()
    assert (texts(page, ".leaving .body"), texts(page, ".answer")) == (["<answer>Left</answer>"], ["I went left."])
    assert page.locator(".board").count() > 0


def test_a_training_runs_curve_stack_and_rewards(page, tmp_path):
    task, folder = load_spec("agentic_rag_mini").open(), tmp_path / "grpo" / "transcripts"
    folder.mkdir(parents=True)
    script = [
        "<plan>Look</plan>",
        "<think>Why?</think><search>x</search>",
        "<think>Hm</think>",
        f"<backtrack>{SCRIPT}</backtrack>",
    ]
    for step, replies in ((0, script), (5, [])):
        episodes = [task.start(instance, 0) for instance in task.instances("validation")[:4]]
        for episode in episodes:
            for reply in replies:
                episode.step(reply)
            while not episode.done:
                episode.step("<answer>?</answer>" if replies else world_solver({"messages": episode.messages()}))
            episode.transcript.amend(1, process_rewards={"retrieval": 0.75})
        lines = [episode.transcript.model_dump_json() for episode in episodes]
        (folder / f"validation_{step:06}.jsonl").write_text("\n".join(lines))

    open_report(page, tmp_path, folder.parent)
    assert texts(page, "#difference b") == ["+100.0 points"]  # the last validation against the first
    assert texts(page, "#levels .bars > span") == ["1 hop", "2 hops", "3 hops", "4 hops"]
    page.click("figure .point >> nth=0")
    page.select_option("#run-b", "-")
    drawn(page, ".steps a:has-text('4 · backtrack')").click()
    assert (texts(page, ".stack .body"), texts(page, ".popped")) == (script[:3], [])  # as the model saw it
    assert (texts(page, ".leaving .body"), texts(page, ".answer")) == (script[1:3], [SCRIPT])
    page.keyboard.press("ArrowRight")
    assert texts(page, ".popped .body") == ["x", "Hm"]
    assert page.locator(".popped .body").first.evaluate(CONTRAST) >= 4.5
    answer = task.instances("validation")[0]["answers"][0]
    assert texts(page, ".missed td") == ["\N{BALLOT X} exact match", answer, "?"]
    drawn(page, ".steps a:has-text('2 · search')").click()
    assert texts(page, ".result .reward") == ["retrieval +0.75"]


def test_4096_episodes_are_unpacked_and_listed_only_as_they_are_opened(page, tmp_path):
    episodes = ({"task": SCRIPT, "instance": str(123 + n // 16), "rollout": n % 16, "turns": [{}]} for n in range(4096))
    lines_of(tmp_path / "many.jsonl", *episodes)
    open_report(page, tmp_path, tmp_path / "many.jsonl", at="episode=4095")
    assert texts(page, "nav a, .player h3") == [SCRIPT, "Instance 378, rollout 15"]
    assert page.evaluate("[blocks.size, document.querySelectorAll('main *').length < 1000]") == [1, True]


@pytest.fixture(scope="module")
def site(careless_entry, solver_run, tmp_path_factory):
    """The solver, the careless player, and that player again under a name of markup."""
    folder = tmp_path_factory.mktemp("board")
    assert command("submit", solver_run, "--name", "Solver", "--out", folder / "solver #1") == 0
    shutil.copytree(careless_entry, folder / "careless")
    twin = shutil.copytree(careless_entry, folder / "twin") / "entry.json"
    assert command("leaderboard", folder, "--out", folder / "site") == 2  # two entries of one name
    twin.write_text(json.dumps(json.loads(twin.read_text()) | {"name": NAME, "note": SCRIPT}))
    (folder / "published.jsonl").write_text(json.dumps({"task": TASK, "model": "Big", "success": 99, "source": SCRIPT}))
    assert command("leaderboard", folder, "--out", folder / "site", "--repository", REPOSITORY) == 0
    return folder / "site"


def test_the_leaderboard_ranks_ties_sorts_and_links_to_episodes(page, site):
    def column(selector):
        return page.locator(f"#{TASK} tbody {selector}").all_text_contents()

    def sorted_by(heading):
        page.click(f"#{TASK} th button:has-text('{heading}')")
        return column(".name")

    page.goto((site / "index.html").as_uri())
    assert (column(".name"), column("td:first-child")) == (["Solver", NAME, "Careless"], ["1", "2=", "2="])
    assert column(".tied") == ["Tied with Careless", f"Tied with {NAME}"]
    assert page.locator(f"#{TASK} .key b").all_text_contents() == ["19.0", "100.0"]
    assert all(text in page.inner_text("#published") for text in ("Not replayed", "Big", SCRIPT))
    assert [sorted_by(heading).index("Solver") for heading in ("Actions", "Actions", "Entry", "Rank")] == [2, 0, 2, 0]
    page.click(f"#{TASK} a:has-text('Solver')")
    assert texts(page, "nav [aria-current], .outcome") == [TASK, "Solved"]


def test_names_stay_text_in_the_markdown_table(site):
    rows = [line for line in (site / "leaderboard.md").read_text().splitlines() if line.startswith("| 2 |")]
    assert rows[0].startswith(r"| 2 | \<img src=x onerror='window.hacked=1'\> \| \[a\](b) | ")


def test_the_leaderboard_explains_itself_and_fits_a_phone(page, site):
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto((site / "index.html").as_uri())
    assert "cannot pull them" in page.inner_text(f"#{TASK}")
    headings = {text for text in page.locator(".ranking th").all_text_contents() if text != "Entry"}
    assert set(page.locator("#columns dt").all_text_contents()) == headings
    assert page.locator("#ragen_bandit .badge").all_text_contents() == ["2 of 16 rollouts"] * 2
    page.click("text=How do I submit?")
    assert page.get_attribute("#submit a", "href") == REPOSITORY and "ragen-tasks submit" in page.inner_text("#submit")
    assert page.inner_text("#submit pre").startswith(f"git clone {REPOSITORY} ") and "Invalid %" in headings
    assert "paper: The limits" in page.inner_text(f"#{TASK}")
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_removed_entrys_page_goes_and_other_files_stay(careless_entry, site, tmp_path):
    pages = shutil.copytree(site, tmp_path / "site") / "entries"
    (pages / "mine.html").write_text("Mine")
    assert command("leaderboard", careless_entry, "--out", pages.parent) == 0
    assert {page.stem for page in pages.iterdir()} == {careless_entry.name, "mine"}
