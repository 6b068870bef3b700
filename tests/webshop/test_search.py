import math

import pytest

from ragen_tasks.envs.games.webshop.shop import open_shop
from ragen_tasks.envs.games.webshop.sources import ShopSettings, locate
from support.shop import listing, write_shop


def index_of(folder, listings):
    return open_shop(locate(ShopSettings(data_dir=write_shop(folder, listings)))).index


def test_scores_are_lucenes_bm25(tmp_path):
    index = index_of(tmp_path, [listing("A", "mug mug " + "x " * 105), listing("B", "mug cup"), listing("C", "cup")])
    idf, mean_length = math.log(1 + 1.5 / 2.5), (107 + 2 + 1) / 3

    def bm25(count, length):
        return idf * count / (count + 0.9 * (0.6 + 0.4 * length / mean_length))

    assert index.scores("mug") == pytest.approx([bm25(2, 104), bm25(1, 2), 0])  # Lucene keeps 107 as 104
    assert index.scores("mug mug unknown") == pytest.approx(2 * index.scores("mug"))


def test_what_is_indexed_and_how_words_are_read(tmp_path):
    fields = {"full_description": "Assembly of 4.25 parts", "small_description": ["first", "second"], "query": "q"}
    index = index_of(tmp_path, [listing("A", "Men's Running Technology", {"Color": ["Teal"]}, **fields)])
    found = ["MEN", "runs", "technological", "assemble", "4.25", "first", "color", "teal"]
    assert [query for query in [*found, "s", "of", "25", "second", "q", "handmade"] if index.search(query)] == found


def test_ties_go_to_the_earlier_product(tmp_path):
    index = index_of(tmp_path, [listing(f"A{99 - n}", "mug") for n in range(60)])
    assert index.search("mug") == tuple(range(50))


def test_a_catalogue_without_words_finds_nothing(tmp_path):
    assert index_of(tmp_path, [listing("A", "the")]).search("the mug") == ()
