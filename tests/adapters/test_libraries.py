"""The GEM and TextArena adapters, against the real libraries."""

import itertools
import random
import re
import sys
from importlib.util import find_spec

import pytest

from ragen_tasks.conformance import check_task
from ragen_tasks.episode import Script, StopReason, rollout
from ragen_tasks.episode.chat.call_syntax import write_call
from ragen_tasks.errors import InputError
from ragen_tasks.spec import build_spec, load_spec
from ragen_tasks.utils.threads import gather, run_blocking
from support import ROOT
from support.evaluation import over_http
from support.policies import bisection

pytestmark = pytest.mark.skipif(
    not (find_spec("gem") and find_spec("textarena")), reason="run scripts/adapter-libraries for GEM and TextArena"
)

EXAMPLES = ROOT / "examples/tasks/libraries"


def codebreaker(body):
    """The first code that fits all of Mastermind's answers so far."""
    first, *rest = (message["content"] for message in body["messages"])
    guesses = [tuple(map(int, re.findall(r"\d", reply))) for reply in rest[::2]]
    pegs = [tuple(map(int, re.findall(r"(\d) (?:black|white)", answer))) for answer in rest[1::2]]

    def marks(code, guess):
        black = sum(a == b for a, b in zip(code, guess, strict=True))
        return black, len(set(code) & set(guess)) - black

    codes = itertools.permutations(range(1, 7), int(re.search(r"(\d) digit", first)[1]))
    return " ".join(map(str, next(code for code in codes if [marks(code, guess) for guess in guesses] == pegs)))


def sudoku_solver(body):
    rows = re.findall(r"^R\d (.*)", body["messages"][-1]["content"], re.MULTILINE)
    cells = {(r, c): digit for r, row in enumerate(rows) for c, digit in enumerate(re.findall(r"[\d.]", row))}
    for (r, c), digit in cells.items():
        seen = {cells[y, x] for y, x in cells if y == r or x == c or (y // 2, x // 2) == (r // 2, c // 2)}
        if digit == "." and len(left := set("1234") - seen) == 1:
            return f"{r + 1} {c + 1} {left.pop()}"
    return "stuck"


def lights_solver(body):
    """Tries each way of pressing the top row, and chases the lights down."""
    rows = re.findall(r"^\d: (.*)", body["messages"][-1]["content"], re.MULTILINE)
    lit = {(r, c) for r, row in enumerate(rows) for c, light in enumerate(row.split()) if light == "O"}
    plans = []
    for top in itertools.product([False, True], repeat=5):
        on, plan = set(lit), []
        for r, c in itertools.product(range(5), repeat=2):
            if (r - 1, c) in on if r else top[c]:
                plan.append((r, c))
                near = {(r, c), (r - 1, c), (r + 1, c), (r, c - 1), (r, c + 1)}
                on ^= {(y, x) for y, x in near if 0 <= y < 5 and 0 <= x < 5}
        if not on:
            plans.append(plan)
    return "{} {}".format(*min(plans, key=len)[0])


def in_gem_itself(env_id, seed, replies):
    import gem

    env = gem.make(env_id)
    env.reset(seed=seed)
    steps = [env.step(reply) for reply in replies]
    return [step[1] for step in steps], steps[-1][2] or steps[-1][3]


def in_textarena_itself(env_id, seed, replies):
    import textarena

    env = textarena.make(env_id)
    env.reset(num_players=1, seed=seed)
    ends = [env.step(reply)[0] for reply in replies]
    return [0] * (len(replies) - 1) + [env.close()[0][0]], ends[-1]


def spec(env_id, **keys):
    return build_spec({"task": "mine", "kind": "gem" if ":" in env_id else "textarena", "env_id": env_id, **keys}, None)


def play(task, *replies, place=0, number=0):
    return rollout(task.episode(task.instances("validation")[place], number), Script(replies))


@pytest.mark.parametrize(
    ("name", "solver"),
    [
        ("gem_guess_number", bisection),
        ("gem_mastermind", codebreaker),
        ("gem_sudoku", sudoku_solver),
        ("textarena_guess_number", bisection),
        ("textarena_mastermind", codebreaker),
        ("textarena_lights_out", lights_solver),
    ],
)
def test_lm_eval_gives_the_librarys_own_rewards_from_three_lines(name, solver):
    yaml = EXAMPLES / f"{name}.yaml"
    assert len(yaml.read_text().splitlines()) == 3
    is_gem = name.startswith("gem")
    scores, transcripts, _ = over_http(
        lambda body: ("\\boxed{%s}" if is_gem else "[%s]") % solver(body),
        task=name,
        model_args="num_concurrent=4",
        include_path=EXAMPLES,
        ragen={"rollouts": 1},
        limit=3,
    )
    assert scores["success_rate"] == 1 and len(transcripts) == 3
    for transcript in transcripts:
        replay = in_gem_itself if is_gem else in_textarena_itself
        rewards, is_over = replay(load_spec(yaml).env_id, int(transcript.instance), [t.reply for t in transcript.turns])
        assert is_over and [turn.reward for turn in transcript.turns] == rewards


@pytest.mark.parametrize(("env_id", "form"), [("game:Game2048-v0-easy", "\\boxed{%s}"), ("2048-v0", "[%s]")])
def test_an_instance_plays_alike_whatever_runs_beside_it(env_id, form):
    """2048 draws at every move."""
    task, moves = spec(env_id).open(), [form % move for move in ("up", "left", "down", "right") * 2]
    alone = [run_blocking(play(task, *moves, place=place)) for place in range(4)]
    assert len({transcript.turns[-1].observation for transcript in alone}) == 4

    def drawing():
        for move in moves:
            random.seed(random.random())
            yield move

    episodes = [task.episode(instance) for instance in task.instances("validation")[:4]]
    assert run_blocking(gather(rollout(episode, Script(drawing())) for episode in episodes)) == alone

    before = random.getstate()
    other = run_blocking(play(task, *moves, number=1))
    assert random.getstate() == before
    assert other.prompt == alone[0].prompt and other.turns != alone[0].turns


def test_partial_credit_is_no_success():
    task = spec("game:GuessTheNumber-v0-hard", env={"max_turns": 1}).open()
    transcript = run_blocking(play(task, "\\boxed{20}"))
    assert 0.5 < transcript.score < 1 and not transcript.success and transcript.stop_reason is StopReason.FINISHED


def test_a_move_inside_reasoning_does_not_count():
    transcript = run_blocking(play(spec("GuessTheNumber-v0").open(), "<think>Not [1].</think> [20]"))
    assert transcript.turns[0].actions == ["[20]"] and "lower" in transcript.turns[0].observation


@pytest.mark.parametrize(
    ("env_id", "turns", "score"),
    [("game:Mastermind-v0-easy", 1, -0.1), ("Mastermind-v0", 2, 0), ("Slitherlink-v0", 2, -1)],
)
@pytest.mark.parametrize("reply", ["", "no move"])
def test_a_malformed_reply_meets_the_games_own_penalty(env_id, turns, score, reply):
    transcript = run_blocking(play(spec(env_id).open(), *[reply] * 5))
    assert (len(transcript.turns), transcript.score, transcript.stop_reason) == (turns, score, StopReason.FINISHED)
    assert not transcript.success and not any(turn.actions for turn in transcript.turns)


def test_the_stack_shows_the_board_again():
    task = spec("LightsOut-v0", memory="stack", format="tags").open()
    turns = run_blocking(play(task, "<answer>[0 0]</answer>", "<summary>I pressed a corner.</summary>")).turns
    assert turns[1].popped == 1 and "Move 1," in turns[0].observation == turns[1].observation


@pytest.mark.parametrize("name", ["gem_mastermind", "textarena_mastermind"])
def test_games_with_hidden_state_conform(name):
    found = check_task(load_spec(EXAMPLES / f"{name}.yaml", {"max_turns": 3}))
    assert [finding for finding in found if finding.fault] == []


def test_a_game_takes_a_prompt_and_tools_of_ones_own():
    tools = [f"{ROOT}/examples/tools/ledger.py:calculate"]
    task = spec("GuessTheNumber-v0", format="tool_calls", tools=tools, instructions="Bisect.").open()
    halve = write_call("calculate", {"left": 20, "operation": "/", "right": 2})
    transcript = run_blocking(play(task, halve, write_call("answer", {"action": "[10]"})))
    assert transcript.prompt.startswith("Bisect.\nYou are Player 0.")
    assert [turn.observation for turn in transcript.turns] == ["10", "The target number is higher."]


def test_gems_random_moves_are_its_baseline():
    task = spec("game:GuessTheNumber-v0-easy", env={"max_number": 4, "max_turns": 1}).open()
    [baseline] = task.baselines(task.instances("validation")[:32])
    assert baseline.scores["success_rate"] == pytest.approx(1 / 4, abs=0.08)


@pytest.mark.parametrize(
    ("env_id", "keys", "message"),
    [
        ("rg:n_queens", {}, "pass the answer to `eval`"),
        ("code:CodeContest", {}, "runs the model's program"),
        ("qa:HotpotQA", {}, "is no game"),
        ("game:Sudoku-v0-esy", {}, "Did you mean 'game:Sudoku-v0-easy'?"),
        ("game:Sudoku-v0-easy", {"env": {"max_turn": 3}}, "Did you mean 'max_turns'?"),
        ("TicTacToe-v0", {}, "is for several players"),
        ("Mastermind-v0-train", {}, "Use Mastermind-v0"),
        ("Mastermind-v0", {"memory": "rewrite"}, "Set `format: tags`"),
        ("FifteenPuzzle-v0", {}, "raises an error when it is won"),
        ("Bandit-v0", {}, "rewards the regret"),
        ("Set-v0", {}, "Say what is a success"),
    ],
)
def test_what_cannot_be_played_is_refused_at_the_start(env_id, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        spec(env_id, **keys).open()


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gem.envs.registration", None)
    with pytest.raises(InputError, match="pip install gem-llm"):
        spec("game:Sudoku-v0-easy").open()


def test_a_game_that_max_turns_ends_still_gives_its_final_reward():
    transcript = run_blocking(play(spec("Mastermind-v0", max_turns=2).open(), "[1 2 3 4]", "[2 3 4 5]"))
    assert transcript.stop_reason is StopReason.FINISHED and transcript.score > 0
