"""Downloads, from a mirror on loopback that serves the made-up catalogue under the real names."""

import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import close_session, constants

from ragen_tasks.envs.games.webshop.sources import MINI, MIRRORS, PUBLISHED, ShopSettings, locate
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import reference_path

NAMES = ["items_shuffle_1000.json", "items_ins_v2_1000.json", "items_human_ins.json"]
FILES = {name: (MINI / name.replace("_1000", "")).read_bytes() for name in NAMES}
REAL_SUMS = {name: published.sha256 for name, published in PUBLISHED.items()}


def use_endpoint(monkeypatch, port):
    """The Hub's client reads HF_ENDPOINT on import, and the proxies when its session opens."""
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    close_session()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """`answer` maps a path and its file to the status and the body. Like the Hub, it redirects to a CDN."""
    state = SimpleNamespace(asked=[], tokens=[], answer=lambda path, data: (200, data))
    state.folder = tmp_path / "webshop" / "downloads"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            status, body = state.answer(self.path, FILES[name]) if name in FILES else (404, b"")
            state.tokens.append(self.headers["Authorization"])
            headers = {"X-Repo-Commit": "0" * 40, "X-Linked-Etag": "etag", "X-Linked-Size": len(body)}
            if self.path.startswith("/cdn/"):
                state.asked.append(self.path.removeprefix("/cdn"))
            elif status == 200:
                status, body = 302, b""
                headers["Location"] = f"http://localhost:{self.server.server_port}/cdn{self.path}"
            self.send_response(status)
            for key, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        use_endpoint(monkeypatch, server.server_port)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
        monkeypatch.setenv("HF_TOKEN", "hf_private")
        monkeypatch.setenv("RAGEN_CACHE_DIR", str(tmp_path))
        monkeypatch.delenv("RAGEN_WEBSHOP_DIR")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        for name, data in FILES.items():
            served = PUBLISHED[name]._replace(size=len(data), sha256=hashlib.sha256(data).hexdigest())
            monkeypatch.setitem(PUBLISHED, name, served)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()
    close_session()


def refusal(mirror):
    with pytest.raises(InputError) as raised:
        locate(ShopSettings())
    message = str(raised.value)
    for needed in (
        *NAMES[:2],
        f"hf download {MIRRORS[0][0]}",
        "https://drive.google.com/uc?id=",
        "RAGEN_WEBSHOP_DIR",
        "ragen_webshop_mini",
    ):
        assert needed in message
    assert list(mirror.folder.rglob("items*")) == []
    return message


def test_the_first_use_downloads_what_it_needs_with_no_token_and_later_ones_nothing(mirror):
    spec = load_spec("ragen_webshop")
    assert mirror.asked == []
    assert [len(spec.open().instances("validation")) for _ in range(2)] == [256, 256]
    repository, revision = MIRRORS[0]
    assert mirror.asked == [f"/datasets/{repository}/resolve/{revision}/{name}" for name in NAMES[:2]]
    assert set(mirror.tokens) == {None}
    load_spec("ragen_webshop_human").open()
    assert [path.rpartition("/")[2] for path in mirror.asked] == NAMES


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (lambda _, data: (200, b"<html>Sign in</html>"), "its file has 20 bytes"),
        (lambda _, data: (200, data * 2), f"its file has {2 * len(FILES[NAMES[0]])} bytes"),
        (lambda path, data: (200, data[:100] if "/cdn/" in path else data), "but has size 100"),
        (lambda _, data: (200, data.replace(b"$", b"#")), "SHA-256 is not the published one"),
        (lambda _, data: (404, b""), "404 Not Found"),
    ],
)
def test_a_wrong_answer_is_not_kept_and_the_error_says_what_to_get(mirror, answer, fault):
    mirror.answer = answer
    assert refusal(mirror).count(fault) == len(MIRRORS)


def test_no_network(mirror, monkeypatch):
    with socket.socket() as silent:  # bound but not listening, so connections are refused
        silent.bind(("127.0.0.1", 0))
        use_endpoint(monkeypatch, silent.getsockname()[1])
        assert refusal(mirror).count("Connection refused") == len(MIRRORS)


def test_offline_mode_and_the_full_catalogue_ask_no_mirror(mirror, monkeypatch):
    with pytest.raises(InputError, match=r"items_shuffle.json \(5,479.7 MB\)"):
        locate(ShopSettings(catalogue="full"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal(mirror)
    assert mirror.asked == []


def test_the_next_mirror_stands_in(mirror):
    mirror.answer = lambda path, data: (503, b"") if MIRRORS[0][0] in path else (200, data)
    assert locate(ShopSettings()).listings.read_bytes() == FILES[NAMES[0]]


def test_a_damaged_download_is_fetched_again(mirror):
    locate(ShopSettings()).listings.write_text("[]")
    assert locate(ShopSettings()).listings.read_bytes() == FILES[NAMES[0]]


def test_racing_first_uses_download_once(mirror):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(locate, [ShopSettings()] * 4))) == 1
    assert len(mirror.asked) == 2


def test_the_one_sum_that_can_be_checked_here():
    assert hashlib.sha256(reference_path(f"webshop/{NAMES[1]}").read_bytes()).hexdigest() == REAL_SUMS[NAMES[1]]
