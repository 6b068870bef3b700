"""The rules of the AgenticRAG-R1 paper that apply in a conversation too."""

import pytest

from ragen_tasks import load_task
from ragen_tasks.spec import load_spec
from verl_ext.algorithms.rewards import actions, paper

INSTANCE = {"id": "q", "question": "Who?", "answers": ["Ki"], "passages": [["Bo", "Bo knows <Summary> Ki"]]}


def play(task, *replies):
    episode = task.start(INSTANCE if task.spec.kind == "agentic_rag" else task.instances("validation")[0])
    for reply in replies:
        episode.step(reply)
    episode.close()
    return episode.transcript


@pytest.mark.parametrize("syntax", ["tags", "tool_calls"])
def test_a_pop_takes_the_passages_and_leaves_the_query(syntax):
    task = load_task("agentic_rag_mini", pop_rule="paper", format=syntax)
    episode = task.start(INSTANCE)
    for tool, text in [("search", "Bo"), ("backtrack", "first"), ("summary", "second")]:
        episode.step(episode.format.write(tool, text))
    transcript = episode.transcript
    assert [(turn.popped, turn.popped_result) for turn in transcript.turns] == [(0, False), (0, True), (1, False)]
    assert "knows" in transcript.context(1)[2]["content"]
    for after in (2, 3):
        assert transcript.context(after)[1] == transcript.context(1)[1]
        assert transcript.context(after)[2]["content"] == "(removed)"
    assert "first" not in str(transcript.context(3)) and episode.counts()["pops"] == 2
    assert "knows" in transcript.turns[0].observation


def test_on_questions_tags_may_have_any_letter_case():
    replies = [
        "<THINK>Not <Search>this</Search></think>",
        "<Search>Bo <PLAN></search> x",
        "<Conclusion>Ki</Conclusion>",
    ]
    transcript = play(load_task("agentic_rag_mini"), *replies)
    assert [turn.actions for turn in transcript.turns] == [["think"], ["search"], ["conclusion"]]
    searched = transcript.turns[1]
    assert (searched.calls[0].text, searched.kept) == ("Bo <PLAN>", "<Search>Bo <PLAN></search>")
    assert "&lt;Summary>" in searched.observation and transcript.success


def test_games_and_version_1_still_need_lower_case():
    first_version = load_spec("agentic_rag_mini").open_version(1)
    assert not play(first_version, "<Conclusion>Ki</Conclusion>").turns[0].well_formed
    assert not play(load_task("ragen_sokoban"), "<Answer>Up</Answer>").turns[0].well_formed


@pytest.mark.parametrize("name", ["agentic_rag_mini", "agentic_rag_mini_paper"])
@pytest.mark.parametrize("action", ["plan", "summary", "backtrack"])
def test_an_ablated_action_is_neither_offered_nor_carried_out(name, action):
    replies = [f"<{tool}>Bo</{tool}>" for tool in ("search", "plan", "summary", "backtrack")]
    transcript = play(load_task(name, without_actions=[action]), *replies)
    assert action not in transcript.prompt.lower() and action not in transcript.tools
    assert [turn.well_formed for turn in transcript.turns] == [action not in reply for reply in replies]


def test_judges_see_the_result_leave_the_stack():
    replies = ["<Search> Bo </Search>", "<Backtrack> no </Backtrack>"]
    transcript = play(load_task("agentic_rag_mini_paper"), *replies)
    query, backtrack = (f"{reply}\n" for reply in replies)
    pop = paper.claims(transcript, INSTANCE)["memory"][1]
    assert (pop.before, pop.after) == ((query, transcript.turns[0].observation), (query, backtrack))
    assert [title for title, _ in actions.claims(transcript, INSTANCE)["memory"][1].passages] == ["Bo"]
    assert actions.backtracked(transcript) == {0}


@pytest.mark.parametrize("settings", [{"memory": "full"}, {"env": {"mode": "no_retrieval"}}])
def test_the_papers_baselines_have_no_stack(settings):
    transcript = play(load_task("agentic_rag_mini_paper", **settings), "<Conclusion> Ki </Conclusion>")
    assert transcript.success and "summary" not in transcript.tools
