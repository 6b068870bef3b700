"""Both ends of Search-R1's protocol."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest

from ragen_tasks.retrieval import BM25Retriever, Corpus, HttpRetriever, LocalRetriever, RetrieverError, client, server
from ragen_tasks.retrieval.base import MAX_QUERY_CHARS
from support.search import made_up_passages, retrieval_server, search_r1_answer, write_corpus
from verl_ext.cli import main

PASSAGES = made_up_passages(200)
FAULTS = {
    "answered 500 'CUDA out of memory'": (500, "CUDA out of memory"),
    "answered 408": (408, ""),
    "<html>Sign in</html>', which is not JSON": (200, "<html>Sign in</html>"),
    "answered 1 results for 2 queries": (200, {"result": [[]]}),
    "no list of lists": (200, {"error": "busy"}),
    'has no "contents"': (200, {"result": [[{"document": {"id": "1"}}], []]}),
    "no answer in 0.1 s (env.timeout)": "silence",
    "gave no answer in": "trickle",
    "could not be reached": "hang up",
}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus(write_corpus(tmp_path_factory.mktemp("served") / "corpus.jsonl", PASSAGES))


@pytest.fixture(scope="module")
def url(corpus):
    with server.serving(LocalRetriever(corpus, BM25Retriever(corpus))) as url:
        yield url


def post(url, **request):
    with httpx.Client(transport=httpx.HTTPTransport(uds=url.removeprefix("unix:"))) as client:
        return client.post("http://localhost/retrieve", **request)


def test_no_other_user_can_reach_a_shared_retriever(url):
    assert Path(url.removeprefix("unix:")).parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("path", ["", "/", "/retrieve", "/retrieve/"])
def test_the_client_asks_as_search_r1s_does_and_nothing_twice(path):
    with retrieval_server() as mock:
        retriever = HttpRetriever(mock.url + path)
        assert retriever.search(["a", "é", "a"], 2) == [[("Echo", "a")], [("Echo", "é")], [("Echo", "a")]]
        assert retriever.search(["é"], 2) == [[("Echo", "é")]]
    assert mock.requests == [{"queries": ["a", "é"], "topk": 2, "return_scores": True}]


@pytest.mark.parametrize("message", FAULTS)
def test_a_lasting_fault_is_retried_and_then_named(message):
    waits = FAULTS[message] in ("silence", "trickle")
    with retrieval_server(lambda _: FAULTS[message]) as mock, pytest.raises(RetrieverError) as raised:
        HttpRetriever(mock.url, timeout=0.1 if waits else 30).search(["a", "b"], 3)
    assert message in str(raised.value) and mock.url in str(raised.value)
    assert waits or len(mock.requests) == 4


def test_passing_faults_leave_no_trace():
    faults = [(503, ""), (200, "<html>"), (200, {"result": []})]
    with retrieval_server(lambda request: faults.pop() if faults else search_r1_answer(request)) as mock:
        assert HttpRetriever(mock.url).search(["a"], 3) == [[("Echo", "a")]]


def test_a_restart_and_a_rate_limit_are_waited_out():
    faults = [(429, ""), (502, ""), *["hang up"] * 5, None]
    with retrieval_server(lambda request: (faults and faults.pop()) or search_r1_answer(request)) as mock:
        retriever = HttpRetriever(mock.url)
        assert [retriever.search([query], 3) for query in "ab"] == [[[("Echo", "a")]], [[("Echo", "b")]]]


def test_a_key_in_the_address_is_in_no_message_or_description():
    with retrieval_server() as mock, pytest.raises(RetrieverError, match=r"retrieve\?key=\*\*\* answered 404"):
        retriever = HttpRetriever(f"{mock.url}?key=sesame")
        assert retriever.describe()["retriever"]["url"] == f"{mock.url}/retrieve?key=***"
        retriever.search(["a"], 3)


def test_a_wrong_address_is_not_retried():
    with retrieval_server() as mock, pytest.raises(RetrieverError, match="answered 404"):
        HttpRetriever(mock.url + "/search").search(["a"], 3)
    assert len(mock.requests) == 1


def test_fewer_passages_than_asked_for_are_a_result_and_more_are_cut():
    answer = {"result": [[], [{"title": "T", "text": str(number)} for number in range(3)]]}
    with retrieval_server(lambda _: (200, answer)) as mock:
        assert HttpRetriever(mock.url).search(["a", "b"], 2) == [[], [("T", "0"), ("T", "1")]]


def test_loopback_is_not_sent_to_a_proxy(monkeypatch):
    with retrieval_server() as proxy, retrieval_server() as mock:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        for name in ("NO_PROXY", "no_proxy", "http_proxy"):
            monkeypatch.delenv(name, raising=False)
        HttpRetriever(mock.url).search(["a"], 1)
    assert (len(proxy.requests), len(mock.requests)) == (0, 1)


def test_the_server_answers_as_search_r1s_does(url):
    title, text = PASSAGES[9]
    document = {"id": "9", "contents": f'"{title}"\n{text}'}
    [hits, none] = post(url, json={"queries": [text, ""], "topk": 2, "return_scores": True}).json()["result"]
    assert (hits[0]["document"], len(hits), none) == (document, 2, []) and hits[0]["score"] > hits[1]["score"]
    [documents] = post(url, json={"queries": [text], "topk": None}).json()["result"]
    assert (documents[0], len(documents)) == (document, 3)


def test_a_url_gives_what_the_local_retriever_gives_for_any_batch(url, corpus):
    queries = [f"w{number} " + "\x01" * (MAX_QUERY_CHARS - 5) for number in range(800)]  # 9.6 MB as JSON
    assert HttpRetriever(url).search(queries, 4) == BM25Retriever(PASSAGES).search(queries, 4)
    assert HttpRetriever(url).describe()["corpus"] == corpus.describe()


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b'{"queries": ["w1 \\ud800"]}', 200, "contents"),
        (b'{"queries": []}', 200, "[]"),
        (b'{"query": "a"}', 422, "queries: Field required"),
        (b'{"queries": "a"}', 422, "queries: Input should be a valid list"),
        (b'{"queries": ["a"], "topk": 101}', 422, "topk"),
        (b"queries=a", 422, "JSON"),
        (b"[" * 100_000, 422, "JSON"),
        (b" " * (8 * 2**20 + 1), 413, "8,388,608 bytes"),
        (b'{"topk": 100, "queries": [%s"a"]}' % (b'"a",' * 655), 413, "65,536"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_odd_requests(url, body, status, message):
    response = post(url, content=body)
    assert response.status_code == status and message in response.text


def test_requests_that_wait_together_are_searched_together(corpus):
    index, batches, arrived, submit = BM25Retriever(corpus), [], [], server.Batcher.submit
    all_arrived = threading.Event()

    class Slow:
        def rank(self, queries, top_k):
            batches.append(queries)
            all_arrived.wait(30)
            return index.rank(queries, top_k)

    def count(self, item):
        arrived.append(item)
        if len(arrived) == 12:
            all_arrived.set()
        return submit(self, item)

    asked = [([f"w{number}", "w100"], 1 + number % 2) for number in range(12)]
    with (
        patch.object(server.Batcher, "submit", count),
        server.serving(LocalRetriever(corpus, Slow())) as url,
        ThreadPoolExecutor(12) as pool,
    ):
        found = list(pool.map(lambda search: HttpRetriever(url).search(*search), asked))
    assert found == [index.search(*search) for search in asked]
    assert len(batches) <= 4 and sum(batch.count("w100") for batch in batches) == 2


def test_the_command_serves_on_loopback_without_torch(corpus, capsys):
    code = "import sys; sys.modules.update(torch=None, faiss=None); from verl_ext.cli import main; main()"
    command = [sys.executable, "-c", code, "serve", corpus.path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = httpx.URL(process.stdout.readline().split()[-1])
            assert url.host == "127.0.0.1"
            assert HttpRetriever(str(url)).search([PASSAGES[3].text], 1) == [[PASSAGES[3]]]
            assert HttpRetriever(str(url)).describe()["retriever"]["terms"] == "any_script"
            assert main(["serve", str(corpus.path), "--port", str(url.port)]) == 2
            assert "Give another --host or --port" in capsys.readouterr().err
        finally:
            process.terminate()
