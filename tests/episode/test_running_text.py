"""The two published protocols, against token sequences that are written out here from their descriptions."""

import asyncio
import re
from types import SimpleNamespace
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.models.huggingface import HFLM

from ragen_tasks import load_task
from ragen_tasks.envs.qa.environment import CONCLUSION, SEARCH
from ragen_tasks.episode import StopReason, Transcript, rollout
from ragen_tasks.episode.encoding import encode_prompt
from ragen_tasks.episode.formats.search_r1 import SearchR1Format
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec, shipped_groups
from support import write_rows
from support.evaluation import Recorder, evaluate, over_http
from support.tiny_model import tiny_model, tiny_tokenizer
from verl_ext.popmask import pack
from verl_ext.sampling import ServerPolicy
from verl_ext.warmup import cloning, lessons

FILE_PROMPT = (
    "Think in <think> and </think>, ask by <search> query </search>, read <information> and </information>, and end "
    "as your like: <answer> Beijing </answer>. Question: who rules Norway?\n"
)
OPENING = f"<|im_start|>user\n{FILE_PROMPT}<|im_end|>\n<|im_start|>assistant\n"
CORPUS = [
    {"id": "0", "contents": '"Norway"\nNorway is  ruled from Oslo.'},
    {"id": "1", "contents": '"Harald V"\nHarald is king of\nNorway.'},
    {"id": "2", "contents": '"Fjords"\nfjord ' + "峡" * 700},
]
TWO_HITS = (
    '\n\n<information>Doc 1(Title: "Harald V") Harald is king of\nNorway.\n'
    'Doc 2(Title: "Norway") Norway is  ruled from Oslo.</information>\n\n'
)
LONG_HIT = '\n\n<information>Doc 1(Title: "Fjords") fjord ' + "峡" * 700 + "</information>\n\n"

#: Each reply as the model writes it, the part that stays, and what follows that.
SEARCH_R1_TURNS = [
    (
        "<think>Ask.</think>\n<search> king Norway </search>\n<information>Doc 1 invented</information>",
        "<think>Ask.</think>\n<search> king Norway </search>",
        TWO_HITS,
    ),
    ("<thinking>Hm</thinking> <search> king", "<thinking>Hm</thinking> <search> king", "\nOnce more.\n"),
    ("<think>Or <search>fjord</search></think>", "<think>Or <search>fjord</search>", LONG_HIT),
    ("<answer> Harald </answer> or <answer> Oslo </answer>", "<answer> Harald </answer>", ""),
]


@pytest.fixture(scope="module")
def tokenizer():
    """As in Qwen's, one token joins a tag's end with a newline. A Chinese character is three tokens."""
    tokenizer = tiny_tokenizer([OPENING, TWO_HITS, "<Search> <Observation> <Conclusion> <Summary>"])
    tokenizer.add_tokens([">\n"])
    return tokenizer


@pytest.fixture(scope="module")
def model_folder(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=8192)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """A Parquet file in Search-R1's layout, and a corpus in wiki-18's."""
    folder = tmp_path_factory.mktemp("data")
    row = {
        "prompt": [{"role": "user", "content": FILE_PROMPT}],
        "reward_model": {"style": "rule", "ground_truth": {"target": ["Harald", "Beijing"]}},
    }
    rows = [{"data_source": source, **row} for source in ("nq", "bamboogle", "bamboogle")]
    pd.DataFrame(rows).to_parquet(folder / "test.parquet")
    return {"questions": str(folder / "test.parquet"), "corpus": str(write_rows(folder / "wiki.jsonl", CORPUS))}


def train(tokenizer, task, replies):
    """Plays on a rollout server that writes these replies in full, and ends each. Gives transcript and calls."""

    async def generate(prompt_ids, params):
        ids = [*tokenizer.encode(replies[len(policy.calls)]), tokenizer.eos_token_id][: params["max_tokens"]]
        return SimpleNamespace(token_ids=ids, log_probs=[-1.0] * len(ids), stop_reason="completed", extra_fields={})

    policy = ServerPolicy(generate, tokenizer, {}, {})
    return asyncio.run(rollout(task.episode(task.instances("validation")[0]), policy)), policy.calls


def play(task, *replies):
    episode = task.start(task.instances("validation")[0])
    for reply in replies:
        episode.step(reply)
    episode.close()
    return episode.transcript


def search_r1_prompts(tokenizer):
    prompts = [tokenizer.encode(OPENING)]
    for _, kept, observation in SEARCH_R1_TURNS[:-1]:
        prompts.append(prompts[-1] + tokenizer.encode(kept) + tokenizer.encode(observation)[:500])
    return prompts


def test_search_r1_in_training(tokenizer, env):
    task = load_task("search_r1_nq", env=env, retry_note="Once more.")
    transcript, calls = train(tokenizer, task, [reply for reply, _, _ in SEARCH_R1_TURNS])
    prompts = search_r1_prompts(tokenizer)
    assert [call.prompt_ids for call in calls] == prompts
    assert prompts[1] != tokenizer.encode(tokenizer.decode(prompts[1]))  # so encoding the text at once would show
    assert tokenizer.decode(prompts[3]).endswith("峡\ufffd")  # and so would truncating the text in place of the ids
    assert (transcript.answer, transcript.score, transcript.metrics["searches"]) == ("Harald", 1, 2)

    assert [tokenizer.decode(call.reply_ids) for call in calls] == [
        "<think>Ask.</think>\n<search> king Norway </search>\n",  # the newline is in the tag's last token
        "<thinking>Hm</thinking> <search> king<|im_end|>",
        "<think>Or <search>fjord</search>",
        "<answer> Harald </answer>",
    ]
    assert all(len(call.log_probs) == len(call.reply_ids) for call in calls)
    row = pack((call.prompt_ids, call.reply_ids) for call in calls)
    assert "information" not in tokenizer.decode(row.input_ids[row.loss_mask])

    stored = Transcript.model_validate_json(transcript.model_dump_json())
    assert [encode_prompt(stored.context(number), tokenizer, {}).ids for number in range(4)] == prompts
    assert stored.turns[2].observation == tokenizer.decode(tokenizer.encode(LONG_HIT)[:500])[:-1] + "峡"


def test_search_r1_through_a_completions_server(tokenizer, model_folder, env):
    replies = iter(reply for reply, _, _ in SEARCH_R1_TURNS)
    scores, _, bodies = over_http(
        lambda body: next(replies),
        "local-completions",
        f"model={model_folder},tokenizer_backend=huggingface,max_length=5121",
        task="search_r1_nq",
        ragen={"env": env, "retry_note": "Once more."},
    )
    assert [prompt for body in bodies for prompt in body["prompt"]] == search_r1_prompts(tokenizer)
    assert {(body["max_tokens"], body["temperature"]) for body in bodies} == {(500, 0)}
    assert scores["em"] == 1


def test_search_r1_on_hf_stops_at_a_search(tokenizer, model_folder, env):
    """The real `generate` runs, with the model's logits replaced by those of the next scripted token."""
    lm, prompts, written = HFLM(model_folder, device="cpu"), [], []
    generate = lm.model.generate

    def scripted(input_ids, logits_processor, **arguments):
        script = [*tokenizer.encode(SEARCH_R1_TURNS[len(prompts)][0]), tokenizer.eos_token_id]
        prompts.append(input_ids[0].tolist())

        def force(ids, logits):
            wanted = torch.tensor([script[ids.shape[1] - input_ids.shape[1]]])
            return 50.0 * torch.nn.functional.one_hot(wanted, logits.shape[-1])

        logits_processor.insert(0, force)
        rows = generate(input_ids=input_ids, logits_processor=logits_processor, **arguments)
        written.append(tokenizer.decode(rows[0, input_ids.shape[1] :]))
        return rows

    with patch.object(lm.model, "generate", scripted):
        scores, [transcript] = evaluate(lm, "search_r1_nq", {"env": env, "retry_note": "Once more."})
    assert prompts == search_r1_prompts(tokenizer)
    assert written[2] == "<think>Or <search>fjord</search><|im_end|>"
    assert transcript.turns[2].reply_tokens == len(tokenizer.encode("<think>Or <search>fjord</search>"))
    assert len(transcript.turns[2].observation) < 300
    assert (scores["em"], scores["cut_rate"]) == (1, 0)


def test_agentic_rag_r1_in_training(tokenizer, env):
    task = load_task("agentic_rag_mini_paper", env={**env, "top_k": 1}, prompt="short")
    replies = [
        "<Plan> Find the king. </Plan> <Search> never read </Search>",
        "<Search> [Wiki_RAG]: Oslo </Search> <Observation> invented </Observation>",
        "No. <Backtrack> A city. </Backtrack>",
        "<Think> I may <search> king </SEARCH>",
        "<Think> Good. </Think>",
        "<Summary> It is Harald. </Summary>",
        "<Observation> Harald",
        "<Conclusion> King Harald </Conclusion>",
    ]
    opening = "<|im_start|>user\nwho rules Norway?<|im_end|>\n<|im_start|>assistant\n"
    plan, oslo = "<Plan> Find the king. </Plan>\n", "<Search> [Wiki_RAG]: Oslo </Search>\n"
    city = "<Observation> [1] Norway: Norway is ruled from Oslo. </Observation>\n"
    backtrack, king = "<Backtrack> A city. </Backtrack>\n", "<Think> I may <search> king </SEARCH>\n"
    harald = "<Observation> [1] Harald V: Harald is king of Norway. </Observation>\n"
    think, summary = "<Think> Good. </Think>\n", "<Summary> It is Harald. </Summary>\n"
    reminder = "<Observation> That was no action. Write one, such as <Search> query </Search>. </Observation>\n"
    stacks = [
        [],
        [plan],
        [plan, oslo, city],
        [plan, oslo, backtrack],
        [plan, oslo, backtrack, king, harald],
        [plan, oslo, backtrack, king, harald, think],
        [plan, oslo, backtrack, king, harald, summary],
        [plan, oslo, backtrack, king, harald, summary, "&lt;Observation> Harald\n", reminder],
    ]
    transcript, calls = train(tokenizer, task, replies)
    expected = [[token for entry in [opening, *stack] for token in tokenizer.encode(entry)] for stack in stacks]
    assert [call.prompt_ids for call in calls] == expected
    assert [encode_prompt(transcript.context(n), tokenizer, {}).ids for n in range(len(stacks))] == expected
    assert tokenizer.decode(calls[0].reply_ids) == "<Plan> Find the king. </Plan>"
    assert transcript.turns[1].calls[0].text == "Oslo"
    assert (transcript.score, transcript.metrics["pops"]) == (pytest.approx(2 / 3), 2)


@pytest.mark.parametrize(
    ("reply", "tool", "text"),
    [
        ("<answer>A</answer> <answer>B</answer> <search>q</search> <answer>C</answer>", "conclusion", "B"),
        ("<search>q <answer>A</answer></search>", "search", "q <answer>A</answer>"),
        ("<search>never closed <answer>A</answer>", "conclusion", "A"),
        ("</search> <answer>A</answer>", None, None),
        ("<Search>q</Search>", None, None),
        ("<search></search>", "search", ""),
        ("<answer>\n</answer>", "conclusion", ""),
    ],
)
def test_how_search_r1_reads_a_reply(reply, tool, text):
    [turn] = play(load_task("search_r1_mini", env={"validation_size": 1}), reply).turns
    assert [(call.name, call.text) for call in turn.calls] == ([(tool, text)] if tool else [])


@pytest.mark.parametrize(
    ("reply", "actions", "kept"),
    [
        ("opened by the template</think> more", ["think"], "opened by the template</think>"),
        ("Oslo </Search> <Conclusion> Oslo </Conclusion>", [], "Oslo </Search>"),
        ("<Search> </Search>", [], "<Search> </Search>"),
        ("Use <Summary>: <Summary> facts </Summary>", ["summary"], "<Summary> facts </Summary>"),
    ],
)
def test_how_agentic_rag_r1_reads_a_reply(reply, actions, kept):
    [turn] = play(load_task("agentic_rag_mini_paper", env={"validation_size": 1}), reply).turns
    assert (turn.actions, turn.kept) == (actions, kept)


TAGS = st.sampled_from(["<search>", "</search>", "<answer>", "</answer>", "<think>", "</think>", "a", " b\n"])


@given(st.lists(TAGS).map("".join))
def test_search_r1s_action_is_the_first_complete_block_of_the_kept_text(reply):
    reading = SearchR1Format([SEARCH, CONCLUSION]).read(reply)
    closing = "</search>" if "</search>" in reply else "</answer>"
    assert reading.kept == "".join(reply.partition(closing)[:2])
    first = re.search(r"(?s)<search>(.*?)</search>|<answer>.*?</answer>", reading.kept)
    if first is None:
        assert not reading.calls
    elif first[1] is None:
        assert reading.calls[0].text == re.findall(r"(?s)<answer>(.*?)</answer>", reading.kept)[-1].strip()
    else:
        assert (reading.calls[0].name, reading.calls[0].text) == ("search", first[1].strip())


def test_search_r1_has_four_rounds_and_no_answer_scores_nothing(env):
    """Its own scorer would take the prompt's example, which is a gold answer here."""
    transcript = play(load_task("search_r1_nq", env=env), *["<search>king</search>"] * 5)
    assert [bool(turn.observation) for turn in transcript.turns] == [True, True, True, True, False]
    assert (transcript.stop_reason, transcript.answer, transcript.metrics["em"]) == (StopReason.TURN_LIMIT, None, 0)


def test_a_files_prompt_is_used_only_where_it_explains_the_format(env, tmp_path):
    assert play(load_task("agentic_rag_mini", env=env, format="search_r1")).prompt == FILE_PROMPT
    assert "Beijing" not in play(load_task("agentic_rag_mini_paper", env=env)).prompt
    assert play(load_task("search_r1_nq", env=env, instructions="Be brief.")).prompt.startswith("Be brief.")
    rows = [{"prompt": [{"role": "user", "content": "who rules Norway?"}], "answer": "Harald"}]
    bare = {**env, "questions": write_rows(tmp_path / "bare.jsonl", rows)}
    assert "<search> query </search>" in play(load_task("search_r1_nq", env=bare)).prompt


def test_each_task_of_the_group_plays_its_own_data_set(env):
    assert len(load_task("search_r1_all", env=env).instances("validation")) == 3
    assert len(load_task("search_r1_bamboogle", env=env).instances("validation")) == 2
    with pytest.raises(InputError, match="no question whose data_source is 'musique'"):
        load_task("search_r1_musique", env=env).instances("validation")


def test_the_papers_tasks_ask_the_same_questions_as_ours():
    for ours, papers in zip(*(shipped_groups()[name] for name in ("agentic_rag", "agentic_rag_paper")), strict=True):
        assert load_spec(papers).env.hub_questions == load_spec(ours).env.hub_questions
        assert load_spec(papers).format == "agentic_rag_r1"


def test_with_no_chat_template_the_text_continues_the_bare_prompt(env):
    tokenizer = tiny_tokenizer([FILE_PROMPT])
    tokenizer.chat_template = None
    _, calls = train(tokenizer, load_task("search_r1_nq", env=env), [SEARCH_R1_TURNS[0][0], "<answer>x</answer>"])
    assert tokenizer.decode(calls[1].prompt_ids) == FILE_PROMPT + SEARCH_R1_TURNS[0][1] + TWO_HITS


def test_backends_that_cannot_continue_a_turn_are_refused_before_any_call(model_folder):
    with pytest.raises(InputError, match=r"a chat API starts a new turn.*local-completions"):
        over_http(None, task="search_r1_mini")
    with pytest.raises(InputError, match="takes its tokenizer"):
        evaluate(Recorder(None), "agentic_rag_mini_paper")
    with pytest.raises(InputError, match="think_end_token"):
        evaluate(HFLM(model_folder, device="cpu", think_end_token="</think>"), "search_r1_mini")


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("ragen_sokoban", {"format": "agentic_rag_r1"}, "this task asks none"),
        ("search_r1_mini", {"memory": "stack"}, "no memory actions"),
        ("search_r1_mini", {"env": {"mode": "no_retrieval"}}, "has a search and an answer"),
        ("search_r1_mini", {"env": {"max_result_chars": 900}}, "set max_observation_tokens"),
        ("search_r1_mini", {"env": {"source": "nq"}}, "env.source is for a question file"),
        ("agentic_rag_mini_paper", {"show_room": True}, "show_room"),
        ("agentic_rag_mini", {"max_observation_tokens": 100}, "is for the formats"),
        ("agentic_rag_mini", {"memory": "full", "without_actions": ["summary"]}, "names summary"),
    ],
)
def test_settings_that_would_have_no_effect_are_refused(task, settings, message):
    with pytest.raises(InputError, match=message):
        play(load_task(task, **settings))


@pytest.mark.parametrize("name", ["search_r1_mini", "agentic_rag_mini_paper"])
def test_the_warm_start_teaches_the_contexts_that_rl_meets(tokenizer, name, tmp_path):
    task = load_task(name, env={"validation_size": 1, "hops": [4]})
    [taught] = lessons.play(task, task.instances("validation"), episodes=1, mistakes=0, seed=0)
    _, calls = train(tokenizer, task, [turn.reply for turn in taught.turns])
    row, is_complete = cloning.to_row(taught, task.spec, tokenizer)
    expected = pack((call.prompt_ids, [*call.reply_ids, tokenizer.eos_token_id]) for call in calls)
    assert taught.success and is_complete and row.input_ids.tolist() == expected.input_ids.tolist()
    with pytest.raises(InputError, match="continues the last one"):
        lessons.write(tmp_path / "episodes.jsonl", [taught])


def test_an_example_is_one_finished_turn():
    transcript = play(load_task("search_r1_mini", num_fewshot=1, env={"train_size": 4, "validation_size": 1}))
    assert [message["role"] for message in transcript.context()] == ["user", "assistant"] * 2
    assert re.fullmatch(r"(?s)<search>.*</information>\n\n<answer> \w+ </answer>", transcript.context()[1]["content"])
