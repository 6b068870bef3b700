"""`prefill` and `examples`, which help a model with the form of its replies."""

import pytest

from ragen_tasks import load_task
from ragen_tasks.episode import StopReason
from ragen_tasks.episode.encoding import encode_prompt, with_prefill
from ragen_tasks.errors import InputError
from ragen_tasks.leaderboard.verify import verify
from support import write_rows
from support.chat_server import Raw, openai_response
from support.evaluation import Recorder, evaluate, over_http
from support.own_code import QUESTION, Answering, played
from support.saved_runs import command, save_run

ONCE = {"task": "ragen_bandit", "limit": 1, "ragen": {"rollouts": 1, "prefill": "<answer>"}}


def continuing(body):
    """A server that goes on with the last message, if it is asked to."""
    last = body["messages"][-1]
    return "Dragon</answer>" if last["role"] == "assistant" and body.get("continue_final_message") else "No."


def opening_another(body):
    """As OpenAI's does, it counts the tokens that close one message and open the next."""
    status, response, _ = openai_response(body, "Dragon</answer>")
    response["usage"]["prompt_tokens"] += 4 * len(body["messages"])
    return Raw(status, response)


@pytest.mark.parametrize("echoed", ["", "<answer>"])
def test_a_chat_server_continues_the_prefill_and_may_repeat_it(echoed):
    scores, [transcript], _ = over_http(lambda body: echoed + continuing(body), **ONCE)
    assert (transcript.turns[0].reply, scores["success_rate"]) == ("<answer>Dragon</answer>", 1)


def test_a_backend_that_takes_text_gets_it_at_the_end_of_the_prompt():
    model = Recorder("Dragon</answer>")
    scores, _ = evaluate(model, **ONCE)
    assert model.batches[0][0][0].endswith("\n\nAssistant:<answer>") and scores["success_rate"] == 1


def refusing(body):
    refusal = {"error": {"message": "Unrecognized request argument supplied: continue_final_message"}}
    return Raw(400, refusal) if "continue_final_message" in body else "Hello."


@pytest.mark.parametrize("server", [opening_another, refusing])
def test_a_server_that_does_not_continue_a_reply_is_refused(server):
    with pytest.raises(InputError, match="`prefill` needs a server that continues a reply"):
        over_http(server, **ONCE)


def test_a_running_text_refuses_it():
    with pytest.raises(InputError, match="takes no `prefill`"):
        load_task("search_r1_mini", prefill="<think>")


def test_a_note_that_the_memory_asks_for_is_not_prefilled():
    policy = Answering(lambda prompt: "<search>mill</search>")
    keys = {"memory": "compact", "memory_args": {"reserve": 9000}, "max_turns": 3, "prefill": "<search>"}
    played(load_task("agentic_rag_mini", **keys), policy)
    assert [prompt.messages[-1]["role"] for prompt in policy.prompts] == ["assistant", "user", "assistant"]


def test_reasoning_that_the_template_opens_is_not_opened_twice(tiny_agent):
    from transformers import AutoTokenizer

    tokenizer, asked = AutoTokenizer.from_pretrained(tiny_agent), [{"role": "user", "content": "Who?"}]
    tokenizer.chat_template += "<think>"
    prompt = encode_prompt(with_prefill(asked, "<think>Well"), tokenizer, {})
    assert (prompt.text, prompt.prefill) == (encode_prompt(asked, tokenizer, {}).text + "Well", "Well")


@pytest.mark.parametrize("memory", ["full", "compact"])
def test_examples_change_neither_the_room_that_is_told_nor_the_turn_of_an_overflow(memory):
    def play(**keys):
        task = load_task(
            "agentic_rag_mini", show_room=True, max_context_tokens=300, max_tokens=20, max_turns=40, **keys
        )
        transcript = played(task, Answering(lambda prompt: "<search>mill dam</search>"))
        return transcript, [turn.observation for turn in transcript.turns]

    (bare, told), (helped, told_with_examples) = play(memory=memory), play(memory=memory, num_fewshot=3)
    assert helped.example_tokens == helped.turns[0].prompt_tokens - bare.turns[0].prompt_tokens > 300
    assert told_with_examples == told and len(told) > 2
    assert (helped.stop_reason is StopReason.CONTEXT_OVERFLOW) == (memory == "full")


def test_no_example_shows_a_test_instance(tmp_path):
    own = {"examples": own_examples(tmp_path / "mine.jsonl", 1), "env": {"high_arm": "Dog"}}
    for keys in ({"num_fewshot": 1}, own):
        with pytest.raises(InputError, match="may not name an arm of the test"):
            _ = load_task("ragen_bandit", **keys).examples
    assert "Dragon" in load_task("ragen_bandit_heldout", num_fewshot=1).examples[1]["content"]

    task = load_task("agentic_rag_mini", num_fewshot=1, env={"train_size": 2})
    tested, other = task.instances("train")
    task.instances = {"train": [tested, other], "validation": [tested]}.get
    assert other["question"] in task.examples[0]["content"]


def own_examples(path, count):
    asked = [[{"role": "user", "content": f"Cat{number} or Dog?"}] for number in range(count)]
    said = [{"role": "assistant", "content": "<answer>Dog</answer>"}]
    return write_rows(path, [{"prompt": prompt, "completion": said} for prompt in asked])


def test_examples_come_from_the_users_file(tmp_path):
    path = own_examples(tmp_path / "mine.jsonl", 9)
    context = load_task("agentic_rag_mini", examples=path, num_fewshot=2).start(QUESTION).messages()
    assert [own["content"] for own in context[:-1]] == [
        text for number in "01" for text in (f"Cat{number} or Dog?", "<answer>Dog</answer>")
    ]
    for count in (0, 10):
        with pytest.raises(InputError, match="has 9 episodes to show"):
            _ = load_task("agentic_rag_mini", examples=path, num_fewshot=count).examples


def test_a_run_with_both_is_submitted_marked_and_verified(tmp_path):
    keys = {"prefill": "<answer>", "examples": str(own_examples(tmp_path / "private.jsonl", 2))}
    run = save_run(tmp_path / "run", continuing, "ragen_bandit", keys)
    assert command("submit", run, "--name", "Mine", "--out", tmp_path / "entry") == 0
    verified = verify(tmp_path / "entry")
    assert verified.tasks["ragen_bandit"].notes == [
        "with 8 tokens of examples before the prompt",
        "each reply was prefilled with '<answer>'",
    ]
    assert '{"prefill": "<answer>", "examples": "YOUR_EXAMPLES"}' in verified.entry.command
    assert "private" not in (tmp_path / "entry/entry.json").read_text()


def test_episodes_do_not_interleave_at_one_request_a_time():
    _, _, bodies = over_http(lambda body: "", task="ragen_sokoban", limit=3, ragen={"rollouts": 1})
    assert [len(body["messages"]) for body in bodies] == [1, 3, 5, 7, 9] * 3
