"""Which questions a task plays, and what it searches."""

import json
import re
from unittest.mock import patch

import pytest

from ragen_tasks.envs.qa.results import shown_passages
from ragen_tasks.episode import Script, StopReason, rollout
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import BM25Retriever, Passage, client
from ragen_tasks.spec import load_spec
from ragen_tasks.utils.threads import gather, run_blocking
from support import write_rows
from support.policies import step_together
from support.search import retrieval_server, search_r1_answer, write_corpus

PASSAGES = [Passage("Cats", "Cats purr."), Passage("Dogs", "Dogs are barking.")]


@pytest.fixture
def files(tmp_path):
    return {
        "questions": write_rows(tmp_path / "q", [{"question": "What do cats do?", "answer": "purr"}]),
        "corpus": write_corpus(tmp_path / "c", PASSAGES),
    }


def open_task(name="agentic_rag_mini", **env):
    return load_spec(name, {"env": env}).open()


def found_for(task, instance, *queries):
    episodes = [task.start(json.loads(json.dumps(instance)), rollout) for rollout in range(len(queries))]
    step_together(episodes, [f"<search>{query}</search>" for query in queries])
    return [shown_passages(episode.transcript.turns[0].calls[0]) for episode in episodes]


def counting_searches():
    return patch.object(BM25Retriever, "_rank", autospec=True, side_effect=BM25Retriever._rank)


def test_the_searches_of_one_step_are_one_request_and_the_wait_is_counted(files):
    with retrieval_server() as server:
        task = open_task(questions=files["questions"], retriever=server.url)
        [question] = task.instances("validation")
        episodes = [task.start(question, rollout) for rollout in range(4)]
        step_together(
            episodes, ["<search>a</search>", "<plan>b</plan>", f"<search>{'c' * 9000}</search>", "<search>a</search>"]
        )
    assert [request["queries"] for request in server.requests[1:]] == [["a", "c" * 2000]]
    assert [e.messages()[-1]["content"][:11] for e in episodes] == [
        "[1] Echo: a",
        "Go on.",
        "[1] Echo: c",
        "[1] Echo: a",
    ]
    assert [episode.counts()["retrieval_seconds"] > 0 for episode in episodes] == [True, False, True, True]


def test_a_retriever_that_dies_fails_only_the_episodes_that_searched(files, monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0)
    with retrieval_server(lambda r: (500, "down") if r["queries"] == ["a"] else search_r1_answer(r)) as server:
        task = open_task(questions=files["questions"], retriever=server.url)
        [question] = task.instances("validation")
        searcher, planner = task.start(question, 0), task.start(question, 1)
        step_together([searcher, planner], ["<search>a</search>", "<plan>b</plan>"])
        assert searcher.transcript.stop_reason is StopReason.FAILED and "500 'down'" in searcher.transcript.failure
        planner.step("<search>b</search>")
    assert planner.messages()[-1]["content"] == "[1] Echo: b"


@pytest.mark.parametrize("status", [400, 500])
def test_a_query_that_the_retriever_refuses_fails_alone(files, monkeypatch, status):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0)
    with retrieval_server(lambda r: (status, "no") if "bad" in r["queries"] else search_r1_answer(r)) as server:
        task = open_task(questions=files["questions"], retriever=server.url)
        [question] = task.instances("validation")
        episodes = [task.start(question, number) for number in range(3)]
        step_together(episodes, [f"<search>{query}</search>" for query in ("a", "bad", "c")])
    assert server.requests[1]["queries"] == ["a", "bad", "c"]
    assert [episode.transcript.stop_reason for episode in episodes] == [None, StopReason.FAILED, None]
    assert [episode.messages()[-1]["content"] for episode in episodes[::2]] == ["[1] Echo: a", "[1] Echo: c"]


def test_a_retriever_that_is_dead_at_the_start_stops_the_run(files):
    with retrieval_server(lambda _: (404, "")) as server, pytest.raises(InputError, match=r"correct env\.retriever"):
        open_task(questions=files["questions"], retriever=server.url).instances("validation")


def test_a_files_own_passages_are_its_corpus_in_any_process_unless_one_is_given(tmp_path, files):
    def own_file(name):
        rows = [{"question": "Q?", "answer": "a", "context": [[name, [text]]]} for text in ("Cats nap.", "Owls hoot.")]
        return write_rows(tmp_path / name, rows)

    reader, worker = open_task(), open_task()
    for name in ("Train", "Validation"):
        first, _ = reader.read_instances(own_file(name))
        assert found_for(worker, first, "owls") == [[(name, "Owls hoot.")]]
    assert reader.resources()["corpus"].items() >= {"name": str(tmp_path / name), "pooled": True, "passages": 2}.items()

    task = open_task(corpus=files["corpus"])
    assert found_for(task, task.read_instances(own_file("Train"))[0], "owls", "cats") == [[], PASSAGES[:1]]
    assert not task.resources()["corpus"]["pooled"]


def test_a_pool_that_lacks_supporting_passages_must_be_asked_for(tmp_path):
    row = {"question": "Q?", "answer": "a", "context": [["A", ["x"]]], "supporting_facts": [["A", 0], ["B", 0]]}
    with pytest.raises(InputError, match="1 of its 2 supporting passages"):
        open_task().read_instances(path := write_rows(tmp_path / "fullwiki", [row]))
    assert open_task(corpus=path).read_instances(path)


def test_workers_share_one_retriever_and_its_cache(files):
    owner = open_task(**files)
    [question] = owner.instances("validation")
    with owner.sharing() as shared, counting_searches() as search:
        workers = [open_task(**files, **shared) for _ in range(2)]
        assert [found_for(worker, question, "barks") for worker in workers] == [[PASSAGES[1:]]] * 2
        assert search.call_count == 1
        workers[0].instances("validation")
        assert workers[0].resources()["corpus"] == owner.resources()["corpus"]
        other = write_corpus(files["corpus"].with_name("other"), PASSAGES[:1])
        with pytest.raises(InputError, match=r"other passages than env\.corpus"):
            open_task(**files | {"corpus": other}, **shared).instances("validation")
    with open_task().sharing() as shared:
        assert shared == {}


def test_a_corpus_beside_a_foreign_server_is_refused(files):
    with retrieval_server() as server:
        with pytest.raises(InputError, match=r"Remove env\.corpus"):
            open_task(**files, retriever=server.url).instances("validation")
        task = open_task(questions=files["questions"], retriever=server.url)
        task.instances("validation")
    assert task.resources()["corpus"] == {"name": "not named by the server"}


def test_plain_rag_searches_in_batches(tmp_path):
    questions = write_rows(tmp_path / "q", [{"question": f"Q{number}?", "answer": "a"} for number in range(200)])
    with retrieval_server() as server:
        task = open_task(questions=questions, retriever=server.url, mode="plain_rag")
        episodes = [task.episode(question) for question in task.instances("validation") * 2]
        prompts = [played.prompt for played in run_blocking(gather(rollout(own, Script([])) for own in episodes))]
    assert [len(request["queries"]) for request in server.requests[1:]] == [128, 72]
    assert all(f"[1] Echo: Q{number % 200}?" in prompt for number, prompt in enumerate(prompts))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda files: {"questions": files["questions"]}, "wiki-18"),
        (lambda files: {"corpus": files["corpus"]}, "Set env.questions"),
        (lambda files: {"retriever": "faiss"}, "made-up worlds with bm25"),
        (lambda files: {**files, "index": files["corpus"]}, "Set `retriever` to faiss"),
        (lambda files: {**files, "retriever": "localhost:8000"}, "or a URL such as"),
        (lambda files: {**files, "retriever": "http://me:secret@127.0.0.1"}, "may hold no key or password"),
        (lambda files: {**files, "corpus": files["corpus"].with_name("none")}, "Check the path"),
        (lambda files: {**files, "corpus": files["questions"]}, "line 1 has no passage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_cannot_be_played(files, given, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        open_task(**given(files)).instances("validation")
    assert "secret" not in str(raised.value)


def test_a_corpus_too_large_for_bm25_is_refused_unread(files):
    with files["corpus"].open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match=r"larger than 1 GiB.*verl-ext index"):
        open_task(**files).instances("validation")


def test_each_split_comes_from_its_hub_file_unless_questions_are_given(files):
    with patch("huggingface_hub.hf_hub_download", return_value=files["questions"]) as download:
        task = open_task("agentic_rag_2wiki", corpus=files["corpus"])
        assert task.instances("train") == task.instances("validation")
        open_task("agentic_rag_2wiki", **files).instances("validation")
    assert [(*call.args, call.kwargs["repo_type"]) for call in download.call_args_list] == [
        ("RUC-NLPIR/FlashRAG_datasets", f"2wikimultihopqa/{split}.jsonl", "dataset") for split in ("train", "dev")
    ]


def test_a_hub_out_of_reach_names_the_way_round(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"test\.tsv of the data set google/frames-benchmark.*env\.questions"):
        open_task("agentic_rag_frames").instances("validation")
