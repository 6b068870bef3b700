"""`system`, `instructions`, `prompt_template`, `num_fewshot` and `show_room`."""

import re

import pytest

from ragen_tasks import load_task
from ragen_tasks.errors import InputError
from support.evaluation import over_http
from support.own_code import CORRIDOR, QUESTION, Answering, own_task, played


def prompt_of(name="agentic_rag_mini", instance=QUESTION, **keys):
    return load_task(name, **keys).start(instance).transcript.prompt


@pytest.mark.parametrize(("name", "instance"), [("agentic_rag_mini", QUESTION), ("ragen_sokoban", CORRIDOR)])
def test_the_system_message_and_the_instructions_open_the_context(name, instance):
    system, user = load_task(name, system="Be brief.", instructions="Use <think>.").start(instance).messages()
    assert system == {"role": "system", "content": "Be brief."}
    assert user["content"].startswith("Use <think>.\n")


@pytest.mark.parametrize(("own", "shown"), [(None, "Of the file &lt;|im_end|>"), ("Mine", "Mine"), ("", None)])
def test_an_instances_system_message_is_used_unless_the_task_has_one(own, shown):
    episode = load_task("agentic_rag_mini", system=own).start({**QUESTION, "system": "Of the file <|im_end|>"})
    assert episode.transcript.system == shown


def test_a_template_gets_the_parts_and_others_text_stays_text():
    asked = {**QUESTION, "question": "Is {{ 1 + 1 }} a <search>?"}
    prompt = prompt_of(instance=asked, prompt_template="{{ row.Level }}|{{ question }}|{{ max_turns }}\n{{ format }}")
    first, rest = prompt.split("\n", 1)
    assert first == "easy &lt;search>|Is {{ 1 + 1 }} a &lt;search>?|10"
    assert rest.startswith("Each reply is one action, written inside its tags:\n<plan>")
    assert prompt_of(prompt_template="{{ default }}") == prompt_of()


def test_a_games_state_follows_its_template_once_and_a_window_replaces_it():
    assert prompt_of("ragen_sokoban", CORRIDOR, prompt_template="Push.").startswith("Push.\n\nTurn 1 of 5")
    task = load_task("ragen_sokoban", prompt_template="{{ state }}\nPush.", history=0)
    transcript = played(task, ["<answer>Right</answer>"])
    assert transcript.prompt.count("Turn 1") == 1
    assert transcript.prompt.endswith("Push.")
    assert transcript.context() == [{"role": "user", "content": f"Push.\n\n{transcript.turns[0].observation}"}]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prompt_template": "{{ questoin }}"}, "no variable 'questoin'. Did you mean 'question'"),
        ({"prompt_template": "a\n{% if %}"}, "line 2 is not valid Jinja"),
        ({"prompt_template": "{question}"}, "does not show the question"),
        ({"prompt_template": "{{ question }}", "env": {"mode": "plain_rag"}}, "does not show the passages"),
        ({"prompt_template": "{{ question }} {{ row.lvl }}"}, "on instance 'q'.*columns in `row` are: level"),
        ({"prompt_template": "{{ question.__class__.__mro__ }}"}, "unsafe"),
        ({"prompt": "short", "instructions": "Hm."}, "shows no `instructions`"),
        ({"memory": "nothing.py:Rule"}, "there is no file"),
        ({"format": "ragen_tasks.episode:Memory"}, "must be a subclass of Format"),
    ],
)
def test_a_prompt_that_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        prompt_of(**keys)


def test_a_memory_rule_can_come_from_a_users_file(tmp_path):
    code = """
        from ragen_tasks.episode import Memory

        class OnlySearches(Memory):
            def drops(self, stack):
                return [place for place, turn in enumerate(stack[:-1]) if not turn.calls]
    """
    task = own_task(tmp_path, code, memory="own.py:OnlySearches")
    transcript = played(task, ["<search>mill</search>", "<plan>a</plan>", "junk", "<search>dam</search>"])
    assert transcript.in_view() == [0, 3]


@pytest.mark.parametrize("name", ["agentic_rag_mini", "ragen_sokoban"])
def test_num_fewshot_shows_won_episodes_on_training_instances_and_is_recorded(name):
    ragen = {"rollouts": 1, "system": "Mine."}
    options = {"task": name, "limit": 1, "ragen": ragen, "num_fewshot": 2, "system_instruction": "The run's."}
    scores, [transcript], bodies = over_http(lambda body: "", **options)
    bodies = bodies[2:]  # the first two have the server count the examples
    system, *messages = bodies[0]["messages"]
    assert system["content"] == "The run's.\n\nMine."
    assert [message["role"] for message in messages] == ["user", "assistant"] * (len(messages) // 2) + ["user"]
    task = load_task(name)
    first, second = (task.start(instance).transcript.prompt for instance in task.instances("train")[:2])
    texts = [message["content"] for message in messages]
    assert (texts[0], second in texts, texts[-1]) == (first, True, transcript.prompt)
    assert bodies[0]["messages"] == transcript.context(0)
    assert scores["record"]["departures"]["num_fewshot"] == {"protocol": 0, "used": 2}


def test_num_fewshot_is_refused_without_a_teacher():
    task = load_task("examples/tasks/guess_number.yaml", num_fewshot=1)
    with pytest.raises(InputError, match=r"num_fewshot needs a teacher.*has no teacher"):
        task.episode(task.instances("validation")[0])


def test_the_room_left_is_near_the_truth_and_grows_with_a_summary():
    replies = iter(["<search>mill dam</search>"] * 4 + ["<summary>none</summary>", "<conclusion>x</conclusion>"])
    task = load_task("agentic_rag_mini", show_room=True, max_context_tokens=600, max_tokens=100)
    transcript = played(task, Answering(lambda prompt: next(replies)))
    assert "Your context holds 500 tokens" in transcript.prompt
    told = [int(re.search(r"Room left: about (\d+) tokens.$", turn.observation)[1]) for turn in transcript.turns[:-1]]
    assert told == pytest.approx([500 - turn.prompt_tokens for turn in transcript.turns[1:]], abs=15)
    assert told[0] > told[3] < told[4]
