"""Reading calls in whatever syntax a chat template has. With -s, the first test prints its counts."""

import json
import random
import time
from collections import Counter
from functools import cache

import pytest

from ragen_tasks.episode.chat.call_syntax import find_calls
from ragen_tasks.episode.chat.decoding import ReplyDecoder
from ragen_tasks.episode.chat.template import template_of
from ragen_tasks.episode.encoding import encode_prompt
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import Turn, WrittenCall
from ragen_tasks.errors import InputError
from support.templates import TEMPLATE_NAMES, tokenizer_with

tokenizer_with = cache(tokenizer_with)

ASKED = [{"role": "user", "content": "Where?"}]
PIECES = [
    "mill",
    " ",
    "\n",
    "é",
    "水車",
    "🌊",
    '"',
    "'",
    "\\",
    "\\n",
    "12",
    "null",
    "True",
    "{",
    "}",
    "]",
    ",",
    ":",
    "=",
]
PIECES += ["<b>", "&amp;", "<think>", "</think>", "[THINK]", "\n<reasoning>", "<tool_call>", "</tool_call>"]
PIECES += ["</parameter>", "</function>", "</arg_value>", "<arg_key>", "[TOOL_CALLS]", "<|im_end|>"]
PIECES += ["\n</parameter>\n</function>\n</tool_call>", "</arg_value></tool_call>"]
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
#: One template for each way to write a call.
FAMILIES = ["qwen3", "qwen3_5_think", "glm4_7", "llama3_1", "mistral_nemo", "mistral_medium_3_5", "gptoss", "gemma4"]
FAMILIES += ["lfm2_2_5", "lfm2_2_5_v3", "olmo3_instruct", "deepseekv4_1_flash", "minicpm5", "muse_spark", "inkling"]


def random_value(rng, depth=0):
    kind = rng.choice([str, str, str, bool, int, float, None, *([list, dict] if depth < 2 else [])])
    if kind is str:
        return "".join(rng.choices(PIECES, k=rng.randrange(8)))
    if kind in (list, dict):
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        return items if kind is list else dict(zip(["größe", "a b"], items, strict=False))
    return {bool: rng.random() < 0.5, int: rng.randint(-9, 10**12), float: rng.uniform(-1, 1) * 1e-6, None: None}[kind]


def tools_for(calls):
    def described(value):
        return {"type": TYPES.get(type(value), ["integer", "null"]), "description": "Any."}

    schemas = {name: {"properties": {key: described(own[key]) for key in own}} for name, own in calls}
    return [Tool(name, "arguments", "does.", schema=schema).function_schema() for name, schema in schemas.items()]


def written(name, calls):
    turn = Turn(reply="", kept="", well_formed=True, written_calls=[WrittenCall(name=n, arguments=a) for n, a in calls])
    return template_of(tokenizer_with(name), {}).as_written_calls(turn)


def read(name, text, tools, prompt=""):
    """From the model's tokens to the calls, which are then read with no tokenizer, as a replay reads them."""
    tokenizer = tokenizer_with(name)
    decoder = ReplyDecoder(tokenizer, {})
    ids = tokenizer.encode(text + tokenizer.eos_token, add_special_tokens=False)
    return find_calls(decoder.complete(prompt, decoder.decode(ids, tools), False, tools), tools)


def round_trip(name, calls):
    text = written(name, calls)
    found = read(name, text, tools_for(calls))
    if found.unreadable:
        return "malformed"
    if name.startswith("muse_spark"):  # which itself changes the value
        calls = json.loads(json.dumps(calls).replace("<|", "< |"))
    got = [(call.name, call.arguments) for call in found.calls]
    assert (json.dumps(got, sort_keys=True), found.content.strip()) == (json.dumps(calls, sort_keys=True), ""), text
    return "exact"


def test_random_calls_are_read_exactly_or_not_at_all():
    results, refused = {}, []
    for name in TEMPLATE_NAMES:
        try:
            encode_prompt(ASKED, tokenizer_with(name), {}, tools=tools_for([("note", {"text": ""})]))
        except InputError as error:
            assert f"chat template of {name} " in str(error)
            refused.append(name)
            continue
        rng, results[name] = random.Random(name), Counter()
        for _ in range(16):
            is_parallel = template_of(tokenizer_with(name), {}).call_syntax.is_parallel
            names = ["note", "get-tide_2"][: rng.randint(1, 1 + is_parallel)]
            keys = ["text", "name", "max_depth"]
            calls = [(own, {key: random_value(rng) for key in keys[: rng.randrange(4)]}) for own in names]
            results[name][round_trip(name, calls)] += 1
    inexact = {name: counts["malformed"] for name, counts in results.items() if counts["malformed"]}
    print(f"\n{len(results) - len(inexact)} exact, {len(refused)} refused: {refused}. Malformed calls: {inexact}")
    assert len(results) - len(inexact) >= 70


@pytest.mark.parametrize("name", FAMILIES)
def test_a_truncated_call_is_never_carried_out_in_part(name):
    calls = [("note", {"text": "Crane 2 is down", "berths": [3, 14], "depth": 125})]
    text, tools = written(name, calls), tools_for(calls)
    for end in range(len(text)):
        found = read(name, text[:end], tools)
        assert [(call.name, call.arguments) for call in found.calls] in ([], calls)
        assert found.calls or found.unreadable or "Crane" not in text[:end]


@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_before_a_call_is_shown_again_as_the_template_shows_it(name):
    tokenizer, tools = tokenizer_with(name), tools_for([("note", {"text": ""})])
    call = {"id": "c00000000", "type": "function", "function": {"name": "note", "arguments": {"text": "Tide"}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    reply |= dict.fromkeys(["reasoning_content", "thinking"], "My plan.")
    result = {"role": "tool", "tool_call_id": "c00000000", "content": "Noted."}

    def stock(*messages, asks=True):
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": asks, "date_string": "today"}
        return tokenizer.apply_chat_template([*ASKED, *messages], strftime_now=lambda form: "today", **options)

    prompt, whole = stock(), stock(reply, asks=False).rstrip("\n")
    assert whole.startswith(prompt)
    found = read(name, whole.removeprefix(prompt), tools, prompt)
    [made] = found.calls
    turn = Turn(reply="", kept=found.content.strip(), well_formed=True, written_calls=[made])
    made.result, kwargs = "Noted.", {"date_string": "today", "strftime_now": lambda form: "today"}
    assert encode_prompt([*ASKED, *turn.messages(0)], tokenizer, kwargs, tools=tools).text == stock(reply, result)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.note "
            '<|constrain|>json<|message|>{"text":"Tide"}<|call|>',
        ),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "note", "parameters": {"text": "Tide"}}<|eom_id|>'),
        ("lfm2_2_5", '<|tool_call_start|>[note(text="Tide")]<|tool_call_end|>'),
        ("qwen3_coder", "<tool_call><function=note><parameter=text>Tide</parameter></function></tool_call>"),
        ("qwen3", '<think><tool_call>{"name": "x"}</tool_call></think><tool_call>{"arguments": {"text": "Tide"}, '
         '"name": "note"}</tool_call>'),
        ("gemma4", '<tool_call>{"name": "note", "arguments": {"text": "Tide"}}</tool_call>'),
    ],
)  # fmt: skip
def test_a_model_may_differ_from_its_template(name, text):
    found = read(name, text, tools_for([("note", {"text": ""})]))
    assert [(call.name, call.arguments) for call in found.calls] == [("note", {"text": "Tide"})]
    assert found.content.rpartition("</think>")[2].strip() == ""


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("qwen3", "<tool_call><function=note><parameter=text>a</function></tool_call>", "value of text is not closed"),
        ("qwen3", "<tool_call><function=note><parameter=text>a <parameter=to>b</parameter></function>", "not closed"),
        ("qwen3", "<function=note><parameter=to>\na</parameter><parameter=x></parameter></function>", "closed"),
        ("qwen3", "So.\n<parameter=to>\na\n</parameter>", "<parameter= is not part of a complete call"),
        ("qwen3", '{"name": "note", "arguments": {}}', "is not part of a complete call"),
        ("qwen3", '<tool_call>{"name": "note", "arguments": {"text": "a </think> b', "JSON breaks off"),
        ("qwen3", '<tool_call>{"name": "note"}</tool_call><tool_call>{"name" 1}</tool_call>', "JSON is not valid"),
        ("qwen3", '<tool_call>{"name": "note", "text": "a"}</tool_call>', 'an object under "arguments"'),
        ("glm4_7", "<tool_call>note" + "<arg_key>to</arg_key><arg_value>a</arg_value>" * 2, "argument to twice"),
        ("mistral_medium_3_5", "[TOOL_CALLS]note[ARGS]a[TOOL_CALLS]other[ARGS]{}", "not part of a complete call"),
        ("gemma4", '<|tool_call>call:note{text:<|"|>a,to:<|"|>b<|"|>}<tool_call|>', "value of text is not closed"),
        ("olmo3_instruct", '<function_calls>note("a")</function_calls>', "not part of a complete call"),
        ("llama3_1", '{"name": "note", "parameters": {"text": "a"}} I hope', "is not closed"),
    ],
)
def test_the_reason_why_a_call_is_malformed_is_known_without_the_tokenizer(name, text, why):
    found = read(name, text, tools_for([("note", {"text": "", "to": ""})]))
    assert (found.calls, "unreadable_call" in found.content) == ([], False)
    assert why in found.unreadable


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("text", ['{"name": "Ada", "born": 1815}', "See [1]: f(a=1) in <functional>."])
def test_an_answer_is_no_call(name, text):
    assert read(name, text, tools_for([("note", {})])) == (text, [], "")


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_a_template_that_takes_one_call_a_message_shows_parallel_calls_in_turn(name):
    made = [WrittenCall(name="note", arguments={"text": f"asked{n}"}, result=f"told{n}") for n in (1, 2)]
    context = [*ASKED, *Turn(reply="", kept="<think>Hm.</think>So.", well_formed=True, written_calls=made).messages(0)]
    text = encode_prompt(context, tokenizer_with(name), {}, tools=tools_for([("note", {"text": ""})])).text
    assert text.index("asked1") < text.index("told1") < text.index("asked2") < text.index("told2")


@pytest.mark.parametrize("name", FAMILIES)
def test_any_valid_schema_is_shown(name):
    odd = {"anything": True, "nothing": False, "rows": {"type": "array", "items": True}, "ref": {"$ref": "#/$defs/A"}}
    schemas = [{"type": "object"}, {"type": "object", "properties": odd, "$defs": {"A": {"enum": [1, 2]}}}]
    tools = [Tool(f"tool{at}", "arguments", "does.", schema=own).function_schema() for at, own in enumerate(schemas)]
    assert "anything" in encode_prompt(ASKED, tokenizer_with(name), {}, tools=tools).text


def template_with(calls):
    """A template that writes this for the calls of a message. There, `{call}` opens a loop over them as `f`."""
    loop = "{% for f in m.tool_calls | map(attribute='function') %}"
    inner = calls.replace("{call}", loop).replace("{pair}", "{% for key, value in f.arguments.items() %}")
    message = "{{ m.content }}{% if m.tool_calls %}" + inner + "{% endif %}<|end|>"
    return "{{ tools }}{% for m in messages %}" + message + "{% endfor %}"


MADE_UP = "{call}<do name={{ f.name }}>{pair}<set {{ key }}>{{ value }}</set>{% endfor %}</do>{% endfor %}"


@pytest.mark.parametrize(
    "calls",
    [
        MADE_UP,
        '[{call}{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}}{{ "," if not loop.last }}{% endfor %}]',
        '{call}<call>{"args": {{ f.arguments | tojson }}, "tool": "{{ f.name }}"}</call>{% endfor %}',
        "{call}Action: {{ f.name }}\nAction Input: {{ f.arguments | tojson }}\n{% endfor %}",
        '{call}<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson | tojson }}}'
        "</tool_call>{% endfor %}",
    ],
)
def test_a_syntax_that_no_known_template_has_is_learnt(calls):
    name, made = template_with(calls), [("note", {"text": "a </think> 12", "rows": [None]}), ("stop", {})]
    assert encode_prompt(ASKED, tokenizer_with(name), {}, tools=tools_for(made)).text
    assert round_trip(name, made) == "exact"
    assert read(name, '[{"name": "Ada"}]', tools_for(made)) == ('[{"name": "Ada"}]', [], "")


def test_a_template_that_changes_values_is_refused():
    tokenizer = tokenizer_with(template_with(MADE_UP.replace("{{ value }}", "{{ value | e }}")))
    with pytest.raises(InputError, match="cannot be read back exactly"):
        encode_prompt(ASKED, tokenizer, {}, tools=tools_for([("note", {})]))


@pytest.mark.parametrize(
    ("schema", "text", "bare", "in_json"),
    [
        ({"type": "boolean"}, "False", False, False),
        ({"type": ["string", "null"]}, "None", None, "None"),
        ({"type": "string", "maxLength": 1}, "12", "12", "12"),
        ({"type": "integer", "minimum": 50}, "12", 12, 12),
        ({"anyOf": [{"type": "integer", "minimum": 50}, {"type": "null"}]}, "12", 12, 12),
        ({"$ref": "#/$defs/Year"}, "2031", "2031", "2031"),
        ({"enum": [1, 2]}, "2", 2, 2),
        ({"oneOf": [{"type": "integer"}, {"type": "array"}]}, "['a', \"it's\\x00\"]", *[["a", "it's\0"]] * 2),
        ({"type": "number"}, "1 apple", "1 apple", "1 apple"),
        (True, "1.10", "1.10", "1.10"),
        (True, '{"a": 1}', {"a": 1}, '{"a": 1}'),
        ({"$ref": "urn:elsewhere"}, "text", "text", "text"),
        ({"type": "no such type"}, "007", "007", "007"),
    ],
)
def test_the_schema_says_what_a_text_stands_for(schema, text, bare, in_json):
    whole = {"properties": {"value": schema}, "$defs": {"Year": {"enum": ["2030", "2031"]}}}
    tool = Tool("set", "arguments", schema=whole)
    reply = f"<tool_call>set<arg_key>value</arg_key><arg_value>{text}</arg_value></tool_call>"
    [call] = find_calls(reply, [tool.function_schema()]).calls
    got = [call.arguments, tool.call(text).arguments, tool.typed_call({"value": text}).arguments]
    assert json.dumps(got) == json.dumps([{"value": value} for value in (bare, bare, in_json)])


@pytest.mark.parametrize("name", ["qwen3_coder", "llama3_1", "mistral_medium_3_5", "gemma4", "lfm2_2_5"])
def test_a_reply_that_repeats_itself_is_read_quickly(name):
    calls = [("note", {"text": "a", "rows": [["b"]]})]
    text, syntax = written(name, calls), template_of(tokenizer_with(name), {}).call_syntax
    replies = [f"{text[:end]}{filler * 50_000}" for end in range(0, len(text), 9) for filler in (" ", "a", "{", "'")]
    replies += [start + text[:end] * 2000 for end in range(1, len(text), 9) for start in ("", "<think>")]
    for reply in replies:
        started = time.process_time()
        find_calls(reply, tools_for(calls), syntax)
        assert time.process_time() - started < 2, reply[:100]
