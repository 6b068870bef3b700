"""Real models' chat templates, read from the installed `trl` package, in evaluation and in training."""

import copy
from os.path import commonprefix
from types import SimpleNamespace

import pytest
from jinja2 import TemplateError
from lm_eval.models.huggingface import HFLM
from tokenizers.processors import TemplateProcessing

from ragen_tasks import load_task
from ragen_tasks.episode.chat.call_syntax import write_call
from ragen_tasks.episode.chat.decoding import ReplyDecoder
from ragen_tasks.episode.chat.template import template_of
from ragen_tasks.episode.encoding import encode_prompt
from ragen_tasks.errors import InputError
from ragen_tasks.harness.backends import open_backend
from ragen_tasks.harness.settings import generation_kwargs
from support.evaluation import evaluate, over_http
from support.own_code import played
from support.templates import template_named
from support.tiny_model import CHATML
from verl_ext.sampling import ServerPolicy

HERMES = ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"]
OTHER_READABLE_CALLS = ["qwen3_coder", "qwen3_5_think", "glm4moe", "glm4_7", "nemotron_3_nano"]
OWN_SYNTAX = ["llama3_1", "gptoss", "gemma4", "mistral_medium_3_5"]
UNREADABLE_CALLS = ["mistral_v3", "gemma3", "smollm2", "phi4"]
OTHERS = ["cohere2", "deepseek_r1_distill", "deepseekv3", "gemma", "lfm2", "llama3", "mistral", "olmo3_think", "phi3"]
NAMES = [*HERMES, *OTHER_READABLE_CALLS, *OWN_SYNTAX, *UNREADABLE_CALLS, *OTHERS]
DRAFT, FINAL = "Perhaps <conclusion>Oslo</conclusion>? No.", "<conclusion>Tromvik</conclusion>"
QUESTIONS = load_task("agentic_rag_mini")


@pytest.fixture(scope="module")
def loaded(tiny_agent):
    """Its tokenizer adds a BOS token, as Llama's and Gemma's do."""
    model = HFLM(str(tiny_agent), device="cpu", max_length=20000)
    model.tokenizer.add_special_tokens({"bos_token": "<|bos|>"})
    bos = ("<|bos|>", model.tokenizer.bos_token_id)
    model.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|bos|> $A", special_tokens=[bos])
    return model


def with_template(loaded, template):
    model = copy.copy(loaded)
    model.tokenizer = copy.deepcopy(loaded.tokenizer)
    model.tokenizer.chat_template = template if "{" in template else template_named(template)
    return model


def in_training(model, replies, **settings):
    """The transcript and the prompts, when the model writes these texts. It closes reasoning that a prompt opens."""
    tokenizer, replies = model.tokenizer, iter(replies)

    async def generate(prompt_ids, params):
        reply = next(replies)
        if tokenizer.decode(prompt_ids).rstrip().endswith("<think>"):
            reply = reply.removeprefix("<think>") if "</think>" in reply else f"</think>{reply}"
        ids = tokenizer.encode(reply + tokenizer.eos_token, add_special_tokens=False)
        return SimpleNamespace(token_ids=ids, log_probs=None, stop_reason="completed", extra_fields={})

    policy = ServerPolicy(generate, tokenizer, {}, {})
    transcript = played(load_task("agentic_rag_mini", max_context_tokens=20000, **settings), policy)
    return transcript, [call.prompt_ids for call in policy.calls]


def in_evaluation(model, transcript):
    backend = open_backend(model, generation_kwargs(QUESTIONS.spec), 20000)
    contexts = (transcript.context(number) for number in range(len(transcript.turns)))
    return backend, [backend.call(context, 0, transcript.tool_schemas).prompt_ids for context in contexts]


@pytest.mark.parametrize("name", NAMES)
def test_both_frameworks_show_the_same_tokens_and_the_transcript_says_what_they_are(loaded, name):
    model = with_template(loaded, name)
    replies = ["<think>a thought</think>", "<think>a reason</think><search>mill</search>", FINAL]
    transcript, prompts = in_training(model, replies)
    backend, evaluated = in_evaluation(model, transcript)
    assert (prompts, transcript.success) == (evaluated, True)
    assert prompts[0][:2] != [model.tokenizer.bos_token_id] * 2
    assert backend.as_history(replies[1], needs_reasoning=False) == transcript.turns[1].kept

    seen, recorded = model.tokenizer.decode(prompts[-1]), [message["content"] for message in transcript.context(2)]
    assert "a thought" in seen
    assert ("a reason" in seen) == ("a reason" in recorded[3])
    assert all(text.strip() in seen for text in recorded)


@pytest.mark.parametrize("name", NAMES)
def test_reasoning_as_the_template_writes_it_is_never_scored(loaded, name):
    model, asked = with_template(loaded, name), [{"role": "user", "content": "Where?"}]
    reasoned = {"role": "assistant", "content": FINAL, "reasoning_content": DRAFT, "thinking": DRAFT}
    prompt = model.tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    try:
        whole = model.tokenizer.apply_chat_template([*asked, reasoned], tokenize=False)
    except TemplateError:
        whole = ""
    written = whole[len(commonprefix([prompt, whole])) :]  # noqa: RUF071
    reply = written if DRAFT in written else f"<think>{DRAFT}</think>{FINAL}"
    assert in_training(model, [reply])[0].answer == "Tromvik"
    decoder = ReplyDecoder(model.tokenizer, {})
    truncated = decoder.complete(prompt, reply.partition("No.")[0], cut=True)
    assert played(QUESTIONS, [truncated]).answer is None


@pytest.mark.parametrize(
    "marked",
    [
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
        "analysis{}assistantfinal",
        "[THINK]{}[/THINK]",
        "<seed:think>{}</seed:think>",
        "<thinking>{}</thinking>",
        "◁think▷{}◁/think▷",
    ],
)
def test_reasoning_in_a_servers_text_is_never_scored_in_games_either(marked):
    def reply(draft, final):
        return lambda body: marked.format(draft) + final

    _, [question], _ = over_http(reply(DRAFT, FINAL), task="agentic_rag_mini", limit=1)
    moves = reply("Maybe <answer>Up</answer>", "<answer>Down</answer>")
    _, [game], _ = over_http(moves, ragen={"rollouts": 1, "max_turns": 1}, limit=1)
    assert (question.answer, game.turns[0].actions) == ("Tromvik", ["Down"])


def test_marks_that_are_special_tokens_survive_decoding_and_think_end_token_names_any_other(loaded):
    tokenizer = with_template(loaded, CHATML).tokenizer
    tokenizer.add_special_tokens({"extra_special_tokens": ["[THINK]", "[/THINK]", "<|done|>"]})
    for text, end, read in [("[THINK]a[/THINK]b", None, "<think>a</think>b"), ("a<|done|>b", "<|done|>", "b")]:
        decoder, ids = ReplyDecoder(tokenizer, {}, end), tokenizer.encode(text + tokenizer.eos_token)
        assert decoder.complete("", decoder.decode(ids), cut=False) == read


@pytest.mark.parametrize("name", [*HERMES, *OTHER_READABLE_CALLS])
def test_calls_as_the_template_writes_them_are_read_and_shown_again(loaded, name):
    model, asked = with_template(loaded, name), [{"role": "user", "content": "Where?"}]
    made = [{"type": "function", "function": {"name": "search", "arguments": {"query": q}}} for q in ("mill", "dam")]
    reply = {"role": "assistant", "content": "", "tool_calls": made}
    written = model.tokenizer.apply_chat_template([*asked, reply], tokenize=False).partition("Where?")[2]
    written = written[written.index("<tool_call>") : written.rindex("</tool_call>")] + "</tool_call>"
    transcript, prompts = in_training(model, [written, "Tromvik"], format="tool_calls")
    assert ([call.text for call in transcript.turns[0].calls], transcript.success) == (["mill", "dam"], True)
    assert prompts == in_evaluation(model, transcript)[1]
    assert written in model.tokenizer.decode(prompts[1])


@pytest.mark.parametrize("name", [*OWN_SYNTAX, "qwen3_5_think"])
def test_a_taught_call_is_read_in_training_and_its_reasoning_is_shown_as_in_evaluation(loaded, name):
    model, reply = with_template(loaded, name), write_call("search", {"query": "12"})
    [turn] = played(load_task("agentic_rag_mini", format="tool_calls"), [reply]).turns
    taught = template_of(model.tokenizer, {}).as_written_calls(turn)
    transcript, prompts = in_training(model, [f"<think>My plan.</think>{taught}", "Tromvik"], format="tool_calls")
    backend, evaluated = in_evaluation(model, transcript)
    assert (transcript.turns[0].calls[0].arguments, transcript.success, prompts) == ({"query": "12"}, True, evaluated)
    seen = model.tokenizer.decode(prompts[1])
    assert (taught in seen, "My plan." in seen) == (True, name != "llama3_1")  # which shows nothing beside a call

    call = backend.call(transcript.context(0), 0, transcript.tool_schemas)
    ids = model.tokenizer.encode(f"</think>{taught}{model.tokenizer.eos_token}", add_special_tokens=False)
    assert backend._reply(call, ids, None).text.endswith(reply)


@pytest.mark.parametrize("name", UNREADABLE_CALLS)
def test_a_template_whose_calls_cannot_be_read_is_refused(loaded, name):
    with pytest.raises(InputError, match=r"chat template .* or set `format: tags`"):
        in_training(with_template(loaded, name), [write_call("search", {})], format="tool_calls")


@pytest.mark.parametrize(
    "template", ["gemma", "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"]
)
def test_a_system_message_that_the_model_would_not_see_is_refused(loaded, template):
    with pytest.raises(InputError, match="no place for a system message"):
        evaluate(with_template(loaded, template), system_instruction="Be brief.")


def test_the_date_in_a_template_is_fixed_unless_the_user_gives_one(loaded):
    tokenizer, asked = with_template(loaded, "llama3_2").tokenizer, [{"role": "user", "content": "."}]
    assert "01 Jan 2026" in encode_prompt(asked, tokenizer, {}).text
    assert "2 May 2030" in encode_prompt(asked, tokenizer, {"date_string": "2 May 2030"}).text
