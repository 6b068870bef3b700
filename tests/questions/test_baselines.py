"""The guessers and the scripted reader, and the tasks of the group `memory`."""

import json
from random import Random

import pytest

from ragen_tasks import load_task
from ragen_tasks.baselines.budget import play_in_budget
from ragen_tasks.data.questions.question import Question
from ragen_tasks.envs.qa import baselines, reader
from ragen_tasks.episode import Bounds, StopReason
from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.episode.memory import MEMORIES
from ragen_tasks.errors import InputError
from ragen_tasks.leaderboard.protocol import eligible_spec
from ragen_tasks.spec import load_spec, shipped_groups
from support.policies import by_words

ROOMY = {"max_context_tokens": 10**5, "max_turns": 99}


def counted(name, **keys):
    task = load_task(name, **keys)
    task.encode = by_words
    return task


def scores_by_player(task):
    return {player.name: player.scores for player in task.baselines(task.instances("validation"))}


RULES = [{"memory": name, "history": 1 if "history" in rule.keys else None} for name, rule in MEMORIES.items()]


@pytest.mark.parametrize("memory", [*RULES, {"memory": "compact", "memory_args": {"reserve": 10**6}}], ids=str)
def test_with_room_the_reader_solves_every_world_under_every_rule(memory):
    env = {"objectives": [1, 3], "hops": [1, 2, 3, 4], "dead_end_rate": 0.5, "validation_size": 8}
    assert scores_by_player(load_task("agentic_rag_multi", env=env, **memory, **ROOMY))["reader"]["em"] == 1


def test_the_reader_knows_only_what_is_in_its_context():
    env = {"objectives": 8, "hops": [1], "dead_end_rate": 0, "top_k": 1, "validation_size": 2}
    scores = scores_by_player(load_task("agentic_rag_multi", env=env, history=3, **ROOMY))
    assert (scores["reader, no notes"]["em"], scores["reader"]["em"]) == (3 / 8, 1)


def test_sixteen_questions_overflow_only_the_full_history():
    ceilings = {}
    for rule in MEMORIES:
        task = counted(f"memory_qa_{rule}", env={"validation_size": 4})
        ceilings[rule] = [bounds.ceiling for bounds in task.bounds(task.instances("validation"))]
    assert ceilings.pop("full")[::3] == [1, 0]
    assert all(own == [1, 1, 1, 1] for own in ceilings.values())


def test_the_ceiling_is_that_of_the_tokenizer_and_there_is_none_without_one():
    task = load_task("memory_easy_full", env={"validation_size": 3})
    instances = task.instances("validation")
    assert task.bounds(instances) == [Bounds(0, None)] * 3 and "no token limit" in task.baselines(instances)[-1].method
    task.encode = by_words
    assert [bounds.ceiling for bounds in task.bounds(instances)] == [1, 1, 1]
    task.encode = lambda messages, tools: Prompt(messages, ids=by_words(messages, tools).ids * 2)
    assert [bounds.ceiling for bounds in task.bounds(instances)] == [1, 1, 0]


def test_a_reader_that_overflows_keeps_the_answers_of_its_last_context():
    env = {"objectives": 8, "hops": [1], "dead_end_rate": 0, "top_k": 1, "validation_size": 1}
    task = counted("memory_qa_full", env=env, max_tokens=50, max_context_tokens=330)
    transcript, scores = baselines.read(task, Question.of(task.instances("validation")[0]), restates=False)
    assert transcript.stop_reason is StopReason.CONTEXT_OVERFLOW
    assert 0 < scores["em"] == (len(transcript.turns) - 1) / 8


def test_notes_that_outgrow_a_reply_end_the_readers_play():
    task = counted("memory_qa_rewrite", env={"objectives": 16, "validation_size": 1}, max_tokens=30)
    assert 0 < scores_by_player(task)["reader"]["em"] < 0.75


@pytest.mark.parametrize(("mistakes", "summaries"), [(0, 3), (1, 0)])
def test_as_a_teacher_the_readers_mistake_is_to_leave_a_summary_out(mistakes, summaries):
    task = load_task("agentic_rag_multi", env={"objectives": 4, "train_size": 1})
    [instance] = task.instances("train")
    episode = task.episode(instance)
    transcript = play_in_budget(task, episode, task.teacher(episode, instance, Random(0), mistakes))
    assert transcript.success and transcript.metrics["pops"] == summaries


def test_scores_are_given_for_each_number_of_questions():
    task = load_task("agentic_rag_multi", env={"validation_size": 2})
    episode = task.start(instance := task.instances("validation")[1])
    episode.step(f"<conclusion>{instance['objectives'][0]['answers'][0]}</conclusion>")
    assert episode.transcript.metrics["em_n4"] == 0.25 and "em_n2" not in episode.transcript.metrics
    assert reader.best_answer(episode.transcript.context(0)) == "; ".join(["unknown"] * 4)


@pytest.fixture
def real_questions(tmp_path):
    answers = {
        "Which came out first, Metropolis or Red River?": "Red River",
        "Who is the father of Mary Shelley?": "William Godwin",
        "Who is the wife of Percy Shelley?": "Mary Shelley",
        "Are Oslo and Bergen in one country?": "yes",
    }
    path = tmp_path / "questions.jsonl"
    path.write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in answers.items()))
    return {"questions": path, "mode": "no_retrieval"}


def test_the_floor_of_real_questions_is_a_guess_from_their_words(real_questions):
    task = load_task("agentic_rag_mini", env=real_questions)
    instances = task.instances("validation")
    assert task.bounds(instances) == [Bounds(1), Bounds(0), Bounds(0), Bounds(1)]
    scores = scores_by_player(task)
    assert scores["names"]["f1"] == pytest.approx((0.8 + 0 + 0.5 + 1) / 4)
    assert scores["last option"]["em"] == 0.5 and "reader" not in scores
    episode = task.start(instances[2])
    episode.step("<conclusion>nobody</conclusion>")
    assert episode.transcript.metrics["f1_floor"] == 0.5


def test_the_reader_refuses_to_teach_real_questions(real_questions):
    task = load_task("agentic_rag_multi", env=real_questions | {"objectives": 2}, memory="full")
    instance = task.instances("validation")[0]
    with pytest.raises(InputError, match=r"Set env\.teacher to solver"):
        task.teacher(task.episode(instance), instance, Random(0), 0)


def test_the_groups_members_differ_only_in_their_memory_and_can_be_submitted():
    groups = shipped_groups()
    for family in ("memory_easy", "memory_qa", "memory_shop", "memory_hotpotqa"):
        specs = [load_spec(name) for name in groups.get(family, groups["memory"]) if name.startswith(family)]
        assert [spec.memory for spec in specs] == list(MEMORIES)
        own = {"task": True, "version": True, "memory": True, "history": True}
        assert len({spec.model_dump_json(exclude=own) for spec in specs}) == 1
    assert all(map(eligible_spec, ["agentic_rag_multi", *groups["memory"], *groups["memory_easy"]]))


def test_worlds_that_share_a_list_of_names_stay_apart():
    env = {"objectives": 8, "hops": [1], "distractors": 2, "names": 112, "validation_size": 8}
    task = load_task("agentic_rag_multi", env=env)
    assert len({title for world in task.instances("validation") for title, _ in world["passages"]}) <= 112
    assert scores_by_player(task)["reader"]["em"] == 1
    with pytest.raises(InputError, match="Set it to 112 or more"):
        load_task("agentic_rag_multi", env=env | {"names": 111})


@pytest.mark.parametrize("keys", [{"format": "tool_calls"}, {"prompt_template": "Say something."}])
def test_no_ceiling_is_claimed_where_the_reader_cannot_play(keys):
    task = counted("agentic_rag_multi", env={"validation_size": 1}, **keys)
    assert task.bounds(task.instances("validation")) == [Bounds(0, None)]
    assert "reader" not in scores_by_player(task)


def test_a_later_answer_that_turns_up_by_accident_skips_no_question():
    env = {"objectives": 8, "hops": [1], "distractors": 0, "top_k": 8, "validation_size": 4}
    assert scores_by_player(load_task("agentic_rag_multi", env=env, **ROOMY))["reader"]["em"] == 1
