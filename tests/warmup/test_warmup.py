import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import ROOT, read_rows
from support.evaluation import evaluate
from support.tiny_model import tiny_model
from verl_ext.cli import main
from verl_ext.warmup import cloning, lessons, tiny
from verl_ext.warmup.cloning import position_gaps

TASKS = ROOT / "benchmarks/learning/tasks"


def warmup(*arguments):
    return main(["warmup", *map(str, arguments)])


@pytest.fixture(scope="module")
def bandit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warmup") / "model"
    assert warmup(TASKS / "bandit.yaml", "-o", folder, "--steps=60", "--width=32", "--layers=1", "--lr=1e-2") == 0
    return folder


def test_a_model_from_nothing_learns_what_the_teacher_does_and_results_record_the_short_prompt(bandit):
    ragen = {"prompt": "short", "max_tokens": 8, "rollouts": 1}
    scores, _ = evaluate("hf", "ragen_bandit", ragen, model_args=f"pretrained={bandit}", device="cpu", limit=16)
    assert scores["success_rate"] == 1
    assert scores["record"]["departures"]["prompt"] == {"protocol": "full", "used": "short"}


def test_a_given_model_is_fine_tuned_and_stays_a_stock_one(bandit, tmp_path):
    assert warmup(TASKS / "bandit.yaml", "--model", bandit, "-o", tmp_path, "--steps=2", "--mistakes=1") == 0
    before, after = map(AutoModelForCausalLM.from_pretrained, (bandit, tmp_path))
    assert after.config._attn_implementation == "sdpa"
    assert 0 < (before.lm_head.weight - after.lm_head.weight).abs().max() < 1e-3


def test_position_gaps_change_the_training_and_leave_a_stock_model(bandit, tmp_path):
    def weights(name, *options):
        assert warmup(TASKS / "bandit.yaml", "--model", bandit, "-o", tmp_path / name, "--steps=2", *options) == 0
        return AutoModelForCausalLM.from_pretrained(tmp_path / name).lm_head.weight

    plain = weights("plain")
    assert torch.equal(plain, weights("none", "--position-gaps=0"))
    assert not torch.equal(plain, weights("some", "--position-gaps=0.5"))


def test_position_gaps_keep_the_order_and_are_the_same_on_every_branch():
    model, seen = tiny_model(), []
    depths = torch.tensor([[*range(400), *range(100, 400)]])
    torch.manual_seed(0)
    with position_gaps(model, 0.2):
        rotary = model.base_model.rotary_emb
        rotary.register_forward_pre_hook(lambda _, args: seen.append(args[1][0]))
        rotary(torch.zeros(1), depths)
    rotary(torch.zeros(1), depths)
    spread, afterwards = seen
    assert set(spread[:400].diff().tolist()) == set(range(1, 14))
    assert torch.equal(spread[100:400], spread[400:]) and torch.equal(afterwards, depths[0])


def test_position_gaps_are_refused_without_rotary_positions():
    model = AutoModelForCausalLM.from_config(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    with pytest.raises(InputError, match="needs rotary positions"), position_gaps(model, 0.1):
        pass


def episodes(name, count=200, **settings):
    spec = load_spec(name, settings)
    task = spec.open()
    return spec, lessons.play(task, task.instances("validation"), count, 0, seed=0)


@pytest.fixture(scope="module")
def board_tokenizer(tmp_path_factory):
    tiny.new_tokenizer(episodes(TASKS / "sokoban.yaml")[1]).save_pretrained(
        folder := tmp_path_factory.mktemp("tokenizer")
    )
    return AutoTokenizer.from_pretrained(folder)


def test_a_short_context_is_the_board_alone_at_one_token_a_cell(board_tokenizer):
    transcript = next(own for own in episodes(TASKS / "sokoban.yaml")[1] if len(own.turns) > 1)
    for turn in (0, 1):
        [message] = transcript.context(turn)
        assert set(message["content"]) <= set("#_OXPS\n")
        assert len(board_tokenizer.encode(message["content"])) == 6 * 6 + 5
    assert transcript.context(0) != transcript.context(1)


@given(st.text().filter(lambda text: "<|" not in text))
def test_the_new_tokenizer_keeps_any_text(board_tokenizer, text):
    assert board_tokenizer.decode(board_tokenizer.encode(text)) == text


@pytest.mark.parametrize(("attention", "syntax"), [("pop_mask", "tags"), ("sdpa", "tags"), ("pop_mask", "tool_calls")])
def test_the_loss_is_that_of_the_written_prompts_and_completions(tmp_path, attention, syntax, monkeypatch):
    monkeypatch.setattr(cloning, "PASS_TOKENS", 400)
    spec, played = episodes("agentic_rag_mini", 6, prompt="short", format=syntax, max_tokens=48)
    assert any(turn.popped for own in played for turn in own.turns)
    lessons.write(tmp_path / "episodes.jsonl", played)
    tokenizer = tiny.new_tokenizer(played)
    stock, losses = tiny_model(vocab_size=len(tokenizer)), []
    for row in read_rows(tmp_path / "episodes.jsonl"):
        prompt, whole = (
            tokenizer.apply_chat_template(messages, tools=row.get("tools"))["input_ids"]
            for messages in (row["prompt"], row["prompt"] + row["completion"])
        )
        log_probs = stock(torch.tensor([whole])).logits[0].log_softmax(-1)
        losses += [-log_probs[at - 1, whole[at]].item() for at in range(len(prompt), len(whole))]
    rows = [cloning.to_row(own, spec, tokenizer)[0] for own in played]
    loss = cloning.fit(tiny_model(attention=attention, vocab_size=len(tokenizer)), rows, 1, 6, 1e-3, False, 0)
    assert loss == pytest.approx(sum(losses) / len(losses), abs=1e-4)


def test_a_tiny_model_learns_native_calls_that_lm_eval_reads(tmp_path):
    (task := tmp_path / "calls.yaml").write_text(
        f"task: calls\nextends: {TASKS / 'bandit.yaml'}\nformat: tool_calls\nmax_tokens: 12"
    )
    assert warmup(task, "-o", tmp_path / "model", "--steps=60", "--width=32", "--layers=1", "--lr=1e-2") == 0
    options = {"model_args": f"pretrained={tmp_path / 'model'}", "device": "cpu", "include_path": str(tmp_path)}
    scores, transcripts = evaluate("hf", "calls", {"rollouts": 1}, limit=8, **options)
    assert scores["success_rate"] == 1 and all(own.turns[0].written_calls for own in transcripts)


def test_a_given_model_is_taught_calls_in_the_syntax_of_its_own_template():
    spec, played = episodes(TASKS / "sokoban.yaml", 20, format="tool_calls", max_tokens=400, max_context_tokens=2000)
    tokenizer, parallel = tiny.new_tokenizer(played), max(played, key=lambda own: len(own.turns[0].calls))
    tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        "<tool_call>{{ call.function.name }}{% for key, value in call.function.arguments.items() %}"
        "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>{% endfor %}{% endfor %}"
    )
    row, _ = cloning.to_row(parallel, spec, tokenizer)
    call = "<tool_call>answer<arg_key>action</arg_key><arg_value>{}</arg_value></tool_call>"
    assert tokenizer.decode(row.input_ids[row.loss_mask]).startswith(
        "".join(map(call.format, parallel.turns[0].actions))
    )


def test_turns_past_the_context_limit_are_not_taught():
    spec, played = episodes("agentic_rag_mini", 20, prompt="short", max_tokens=24, max_context_tokens=1024)
    tokenizer, longest = tiny.new_tokenizer(played), max(played, key=lambda own: len(own.turns))
    row, whole = cloning.to_row(longest, spec.model_copy(update={"max_context_tokens": 100}), tokenizer)
    assert not whole and row.loss_mask.any() and row.position_ids.max() < 100


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("ragen_bandit", "Give --out"),
        ("ragen_bandit -o taken", "taken is in use"),
        ("ragen_bandit --episodes=1 --write-episodes taken/file", "Give --write-episodes a new file"),
        ("ragen_bandit -o new --mistakes=50", "mistakes: Input should be less than or equal to 1"),
        ("ragen_bandit -o new --width=50", "multiple of 8"),
        ("ragen_bandit -o new --model=./taken", "--model ./taken did not load"),
        ("ragen_bandid -o new", "Did you mean 'ragen_bandit'?"),
        ("ragen_webshop_mini -o new --mistakes=0.5", "no actions to draw mistakes from"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, monkeypatch, capsys, arguments, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/file").write_text("mine")
    assert warmup(*arguments.split()) == 2 and said in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["taken", "file"]
    assert (tmp_path / "taken/file").read_text() == "mine"
