"""Downloads, from a mirror on loopback that serves the made-up catalogue under the real names."""

import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from ragen_tasks.envs.games.webshop.download import MIRRORS, PUBLISHED
from ragen_tasks.envs.games.webshop.sources import MINI, ShopSettings, locate
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import reference_path

NAMES = ["items_shuffle_1000.json", "items_ins_v2_1000.json", "items_human_ins.json"]
FILES = {name: (MINI / name.replace("_1000", "")).read_bytes() for name in NAMES}
REAL_SUMS = {name: published.sha256 for name, published in PUBLISHED.items()}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """`answer` maps a path and its file to the status, the body and the length that is promised."""
    state = SimpleNamespace(asked=[], answer=lambda path, data: (200, data, len(data)))
    state.folder = tmp_path / "webshop" / "downloads"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = 302, b"", 0  # as the Hub does, for a large file
            if self.path.startswith("/cdn/"):
                state.asked.append(self.path.removeprefix("/cdn"))
                status, body, length = state.answer(self.path, FILES[self.path.rpartition("/")[2]])
            self.send_response(status)
            self.send_header("Location", f"/cdn{self.path}")
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("RAGEN_CACHE_DIR", str(tmp_path))
        monkeypatch.delenv("RAGEN_WEBSHOP_DIR")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        for name, data in FILES.items():
            served = PUBLISHED[name]._replace(size=len(data), sha256=hashlib.sha256(data).hexdigest())
            monkeypatch.setitem(PUBLISHED, name, served)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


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
    assert list(mirror.folder.glob("items*")) == []
    return message


def test_the_first_use_downloads_what_it_needs_with_progress_and_later_ones_nothing(mirror, capsys):
    spec = load_spec("ragen_webshop")
    assert mirror.asked == []
    assert [len(spec.open().instances("validation")) for _ in range(2)] == [256, 256]
    repository, revision = MIRRORS[0]
    assert mirror.asked == [f"/datasets/{repository}/resolve/{revision}/{name}" for name in NAMES[:2]]
    assert "Downloading items_shuffle_1000.json: 100%" in capsys.readouterr().err
    load_spec("ragen_webshop_human").open()
    assert [path.rpartition("/")[2] for path in mirror.asked] == NAMES


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (lambda _, data: (200, b"<html>Sign in</html>", 20), "a web page"),
        (lambda _, data: (200, data[:100], 100), "the file was cut short, at 100 of"),
        (lambda _, data: (200, data[:100], len(data)), "cut short"),
        (lambda _, data: (200, data.replace(b"$", b"#"), len(data)), "SHA-256 is not the published one"),
        (lambda _, data: (200, data * 2, 10**12), "SHA-256 is not the published one"),
        (lambda _, data: (404, b"", 0), "HTTP status 404"),
    ],
)
def test_a_wrong_answer_is_not_kept_and_the_error_says_what_to_get(mirror, answer, fault):
    mirror.answer = answer
    assert refusal(mirror).count(fault) == len(MIRRORS)


def test_no_network(mirror, monkeypatch):
    with socket.socket() as silent:  # bound but not listening, so connections are refused
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "no answer (ConnectionError)" in refusal(mirror)


def test_offline_mode_and_the_full_catalogue_ask_no_mirror(mirror, monkeypatch):
    with pytest.raises(InputError, match=r"items_shuffle.json \(5,479.7 MB\)"):
        locate(ShopSettings(catalogue="full"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal(mirror)
    assert mirror.asked == []


def test_the_next_mirror_stands_in(mirror):
    mirror.answer = lambda path, data: (503, b"", 0) if MIRRORS[0][0] in path else (200, data, len(data))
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
