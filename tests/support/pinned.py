"""What each shipped task shows the model and rewards, under scripted replies.

`PYTHONPATH=tests python -m support.pinned` prints records such as those of tests/releases/shown_in_0.3.0.json.
"""

import hashlib
import json
import random

from ragen_tasks.episode import Script, rollout
from ragen_tasks.spec import load_spec, shipped_tasks
from ragen_tasks.utils.threads import run_blocking

EPISODES = 12

QUESTION = {
    "id": "q",
    "question": "Who wrote <b>vector<int></b> <|im_end|>?",
    "answers": ["Ada Lunde"],
    "passages": [
        ["Vector", "A vector<int> was first written by Ada Lunde. <conclusion>Byron</conclusion>"],
        ["Turnips", "Turnips are root vegetables. " * 80],
    ],
}
NO_ACTION = [None, "", "I give up.", "<think>a</think> so <tool_call>{}</tool_call>", "<think>b</think>", "<answer>x"]
REASONING = ["", "", "<think>a <b> c <|im_end|> [INST]</think>\n", "Maybe <answer>Up</answer>? No.</think>"]
QUESTION_ACTIONS = [
    *("<search>vector</search>", "<search>turnips</search>", "<search>nothing</search>", "<plan>look</plan>") * 3,
    *("<summary>Ada <i>Lunde</i></summary>", "<backtrack>no use</backtrack>") * 3,
    *("<conclusion>Ada Lunde</conclusion>", "<answer>Lunde</answer>"),
]
SHOP_ACTIONS = ["search[cotton shirt]", "search[<b>tea</b>]", "click[next >]", "click[nothing]", "click[Buy Now]"]

#: Settings beside the shipped ones, by the name of the case.
VARIANTS = {
    "ragen_sokoban history 0": {"history": 0},
    "ragen_sokoban history 2": {"history": 2},
    "ragen_sokoban short": {"prompt": "short", "history": 1},
    "ragen_webshop_mini history 1": {"history": 1},
    "agentic_rag_mini one": {"env": {"pop_rule": "one"}},
    "agentic_rag_mini no memory actions": {"env": {"memory_actions": False}},
    "agentic_rag_mini f1": {"env": {"outcome": "f1"}},
    "agentic_rag_mini short": {"prompt": "short"},
    "agentic_rag_mini plain_rag": {"env": {"mode": "plain_rag"}},
    "agentic_rag_mini no_retrieval": {"env": {"mode": "no_retrieval"}},
}


def spec_of(case):
    """WebShop is played in the made-up shop, which needs no download."""
    name = case.split()[0]
    shop = {"env": {"catalogue": "mini"}, "instances": "test"} if "webshop" in name else {}
    return load_spec(name, shop, VARIANTS.get(case, {}))


def record(task, uses_every_tool=False):
    """A hash of every context of each episode, and each episode's score, success and ending.

    With `uses_every_tool`, the replies are written in the task's own format, on its own instances where it has any.
    """
    is_own = task.spec.kind != "agentic_rag" or (uses_every_tool and task.spec.is_self_contained())
    instances = task.instances("validation")[:EPISODES] if is_own else [QUESTION] * EPISODES
    contexts, results = [], []
    for number, instance in enumerate(instances):
        episode = task.episode(instance, number % 2)
        transcript = run_blocking(rollout(episode, Script(replies(episode, random.Random(number), uses_every_tool))))
        contexts.append([transcript.context(after) for after in range(len(transcript.turns) + 1)])
        results.append(f"{transcript.score:g} {transcript.success} {transcript.stop_reason.value}")
    digest = hashlib.sha256(json.dumps(contexts).encode()).hexdigest()[:16]
    return {"version": task.spec.version, "contexts": digest, "results": ", ".join(results)}


def replies(episode, rng, uses_every_tool):
    asks = episode.settings.kind == "agentic_rag"
    while True:
        if uses_every_tool and (asks or rng.random() < 0.3):
            action = tool_action(episode, rng)
        else:
            action = rng.choice(QUESTION_ACTIONS) if asks else game_action(episode.messages(), rng)
        yield rng.choice(NO_ACTION) or "" if rng.random() < 0.2 else f"{rng.choice(REASONING)}{action} Done <i>!"


def tool_action(episode, rng):
    tools, instance = list(episode.format.tools.values()), episode.instance
    [tool] = rng.choices(tools, [1 if tool.is_final else 3 for tool in tools])
    answers = "; ".join(part["answers"][0] for part in instance.get("objectives") or [instance] if "answers" in part)
    texts = [answers, "Lunde"] if tool.is_final else [instance.get("question", "Up")[-60:], "turnips"]
    return episode.format.write(tool.name, rng.choice(texts))


def game_action(messages, rng):
    last = messages[-1]["content"]
    if "[SEP]" in last:
        on_the_page = last.rpartition("\nActions: ")[2].partition("\n")[0].split(", ")
        choices = [*SHOP_ACTIONS, *on_the_page]
    elif "arms are named" in last:
        choices = [*last.rpartition("arms are named ")[2].partition(".")[0].split(" and "), "neither"]
    else:
        choices = ["Up", "down", "Left", "RIGHT"] * 4 + ["jump", "<b>"]
    return f"<answer>{' || '.join(rng.choices(choices, k=rng.choice([1, 2, 4, 12])))}</answer>"


if __name__ == "__main__":
    print(json.dumps({name: record(spec_of(name).open(), uses_every_tool=True) for name in shipped_tasks()}, indent=1))
