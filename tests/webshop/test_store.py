import json
import subprocess
import sys
from unittest.mock import patch

import pytest

from ragen_tasks.envs.games.webshop import shop as store
from ragen_tasks.envs.games.webshop.shop import open_shop
from ragen_tasks.envs.games.webshop.sources import ShopSettings, locate
from ragen_tasks.errors import InputError
from support.shop import listing, write_shop

# Opens a shop when its input ends. At the last step of a build it says so, then lingers or dies.
CHILD = """
import os, sys, time
from ragen_tasks.envs.games.webshop.env import WebShopEnv
from ragen_tasks.envs.games.webshop.search import IndexWriter

def write(self, folder, write=IndexWriter.write):
    print("built", flush=True)
    os._exit(9) if sys.argv[2] == "die" else time.sleep(1)
    write(self, folder)

IndexWriter.write = write
print("ready", flush=True)
sys.stdin.read()
print(WebShopEnv(sys.argv[1]).reset(seed=0)[0])
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return write_shop(tmp_path / "data", [listing("MUG", "Mug", pricing="$1 - $900")])


def shop_in(folder):
    return open_shop(locate(ShopSettings(data_dir=folder)))


def stores(cache):
    return [path for path in cache.glob("webshop/stores-v1/*/*") if path.is_dir()]


def child(folder, ending):
    command = [sys.executable, "-c", CHILD, folder, ending]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_the_source_is_read_once_and_left_alone(folder):
    before = sorted(folder.iterdir())
    first = shop_in(folder)
    with patch.object(store, "read_products", side_effect=AssertionError):
        assert shop_in(folder) is first
    assert sorted(folder.iterdir()) == before


def test_an_edit_of_the_same_size_replaces_the_store_and_an_open_shop_goes_on(folder, cache):
    old = shop_in(folder)
    new = shop_in(write_shop(folder, [listing("MUG", "Cup", pricing="$1 - $900")]))
    assert [(shop.catalogue.product(0).title, shop.index.search("cup")) for shop in (old, new)] == [
        ("Mug", ()),
        ("Cup", (0,)),
    ]
    assert old.identity() != new.identity()
    assert len(stores(cache)) == 1


@pytest.mark.parametrize("damage", ["cut", "missing", "manifest", "version"])
def test_a_damaged_store_is_built_again(folder, damage):
    sources = locate(ShopSettings(data_dir=folder))[:2]
    built = store.ensure_store(*sources)
    files = {path: path.read_bytes() for path in built.iterdir()}
    manifest = built / "manifest.json"
    if damage == "missing":
        (built / "terms.npy").unlink()
    elif damage == "version":
        manifest.write_text(json.dumps(json.loads(files[manifest]) | {"format_version": 2}))
    else:
        (manifest if damage == "manifest" else built / "products.jsonl").write_text("[")
    assert {path: path.read_bytes() for path in store.ensure_store(*sources).iterdir()} == files


def test_after_a_killed_build_racing_processes_build_once_and_play_alike(folder, cache):
    killed, *racers = children = [child(folder, ending) for ending in ("die", "linger", "linger")]
    assert [process.stdout.readline() for process in children] == ["ready\n"] * 3
    assert killed.communicate()[0] == "built\n"
    assert [path.suffix for path in stores(cache)] == [".part"]
    for racer in racers:
        racer.stdin.close()
    waiter, builder = sorted(racer.stdout.read() for racer in racers)
    assert [racer.wait() for racer in racers] == [0, 0]
    assert builder == f"built\n{waiter}"
    assert shop_in(folder).goals.goal(0).instruction in waiter
    assert [path.suffix for path in stores(cache)] == [""]


def test_a_failed_build_leaves_nothing(folder, cache):
    with pytest.raises(InputError, match="pricing"):
        shop_in(write_shop(folder, [listing("MUG", "Mug"), listing("CUP", "Cup", pricing="dear")]))
    assert stores(cache) == []


def test_a_cache_that_cannot_be_written_is_named(folder, cache):
    cache.write_text("a file")
    with pytest.raises(InputError, match=r"Cannot write in .*Set RAGEN_CACHE_DIR"):
        shop_in(folder)


def test_the_usual_cache_is_hugging_faces(folder, cache, monkeypatch):
    monkeypatch.delenv("RAGEN_CACHE_DIR")
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(cache))
    shop_in(folder)
    assert len(stores(cache / "ragen-agent-eval")) == 1
