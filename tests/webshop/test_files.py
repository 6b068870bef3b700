import json
import shutil
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.envs.games.webshop.records import read_list
from ragen_tasks.envs.games.webshop.shop import open_shop
from ragen_tasks.envs.games.webshop.sources import MINI, ShopSettings, locate
from ragen_tasks.errors import InputError
from support.shop import listing, write_shop

LISTINGS, NOTES = "items_shuffle_1000.json", "items_ins_v2_1000.json"
MUG = listing("MUG", "Café Mug", {"Color": ["Red", "Blue"]})


def shop_in(folder, **settings):
    return open_shop(locate(ShopSettings(data_dir=folder, **settings)))


def upper_keys(text):
    return json.dumps(json.loads(text, object_hook=lambda row: {f"{key.upper()} ": row[key] for key in row})).encode()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n" + text + "\n").replace("\n", "\r\n\r\n").encode(),
        upper_keys,
    ],
)
def test_files_as_people_save_them_give_the_same_shop(tmp_path, save):
    for path in MINI.glob("*.json"):
        (tmp_path / path.name.title()).write_bytes(save(path.read_text(encoding="utf-8")))
    assert shop_in(tmp_path, goals="human").identity() == shop_in(MINI, goals="human").identity()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><title>Quota exceeded</title>", "is a web page"),
        (json.dumps(MUG).encode(), "starts with '{'"),
        (b"[]", "holds no product"),
        (json.dumps([MUG, MUG], indent=1).encode()[:-60], r"line \d\d, entry 2 is not valid JSON.*if it was cut"),
        (json.dumps([MUG]).encode()[:-1], "it ends too soon"),
        (json.dumps([MUG]).encode() * 2, "more after the closing"),
        (b'[\n\n{"asin": "A",\n}]', "line 4, entry 1 is not valid JSON"),
        (b'[\n{"asin": "A", "name": "Caf\x81"}]', "line 2 is not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b'[{"name": "' + b"x" * 4_000_000 + b'"}]', "over 4,000,000 characters"),
        (b'["mug"]', "line 1, entry 1 holds a str"),
    ],
    ids=range(12),
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, content, message):
    (write_shop(tmp_path, [MUG]) / LISTINGS).write_bytes(content)
    with pytest.raises(InputError, match=f"{LISTINGS}.*{message}"):
        shop_in(tmp_path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (MUG | {"name": None}, "line 2, entry 1: name: Field required"),
        (MUG | {"pricing": "$12,50"}, r"pricing: cannot read '\$12,50'"),
        (MUG | {"pricing": "12 euros"}, "pricing: cannot read"),
        (MUG | {"pricing": -1}, "pricing: cannot read"),
        (MUG | {"customization_options": {"Color": "Red"}}, "write options as"),
        (MUG | {"customization_options": {"Color": [{"label": "Red"}]}}, "each entry of 'color'"),
        ({key.replace("pricing", "price"): value for key, value in MUG.items()}, r"No product .* has \['pricing'\]"),
        (listing("MUG", "Mug", {name: range(100) for name in "abcde"}), "MUG there are over 100,000,000 goals"),
    ],
)
def test_a_bad_product_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        shop_in(write_shop(tmp_path, [row]))


@pytest.mark.parametrize(
    ("notes", "message"),
    [
        ({"OTHER": {"attributes": []}}, "names no product"),
        ({"MUG": {"attributes": []}}, "has no instruction for a product"),
        ({"MUG": {"attributes": "handmade"}}, "attributes: Input should be a valid list"),
        ({"MUG": {"attributes": [], "instruction": "Find me a mug"}}, "give both"),
        ({"MUG": {"attributes": [], "instruction": "Find", "instruction_attributes": [" "]}}, "at least 1 character"),
    ],
)
def test_bad_attributes_are_refused(tmp_path, notes, message):
    with pytest.raises(InputError, match=f"{NOTES}.*{message}"):
        shop_in(write_shop(tmp_path, [MUG], notes))


@pytest.mark.parametrize(
    ("pricing", "prices"),
    [("", [100]), (None, [100]), (float("nan"), [100]), (7, [7]), (" 7.5", [7.5]), ("$1,299.00$1,399", [1299, 1399])],
)
def test_prices(tmp_path, pricing, prices):
    shop = shop_in(write_shop(tmp_path, [MUG | {"pricing": pricing}]))
    assert shop.catalogue.product(0).prices == prices
    assert prices[0] < shop.prices[0] < prices[1] if prices[1:] else shop.prices[0] == prices[0]


def test_products_are_cleaned_and_skipped_as_in_webshop(tmp_path, caplog):
    options = {"Color": [{"value": " Red/White ", "url": None}], "Size": None}
    mug = MUG | {"customization_options": options, "small_description": "One bullet", "query": " Mugs "}
    skipped = [listing(asin, "Skipped") for asin in ("MUG", "nan", "ELEVENCHARS")]
    catalogue = shop_in(write_shop(tmp_path, [mug, *skipped])).catalogue
    product = catalogue.product(0)
    assert (product.options, product.bullets, product.query) == ({"color": ["red | white"]}, ["One bullet"], "mugs")
    assert (len(catalogue), product.title) == (1, "Café Mug")
    assert "Skipped 3 products" in caplog.text


JSON = st.recursive(
    st.none() | st.integers(0, 999) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
).filter(lambda value: len(json.dumps(value, indent=1)) < 50)


@given(st.lists(JSON, max_size=30), st.sampled_from([None, 0]), st.sampled_from(["utf-8", "utf-16"]), st.data())
def test_a_small_window_reads_what_json_does_and_notices_any_cut(tmp_path_factory, values, indent, encoding, data):
    path = tmp_path_factory.getbasetemp() / "streamed.json"
    content = json.dumps(values, indent=indent, ensure_ascii=False).encode(encoding)
    with patch("ragen_tasks.data.json_stream.MAX_MEMBER_CHARS", 50):
        path.write_bytes(content)
        assert [value for _, value in read_list(path)] == values
        path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
        with pytest.raises(InputError):
            list(read_list(path))


def test_data_dir_comes_before_the_variable_and_mini_ignores_the_variable(tmp_path, monkeypatch):
    one, other = (write_shop(tmp_path / name, [MUG]) for name in ("one", "other"))
    monkeypatch.setenv("RAGEN_WEBSHOP_DIR", str(one))
    cases = [{}, {"data_dir": other}, {"catalogue": "mini"}]
    assert [locate(ShopSettings(**case)).listings.parent for case in cases] == [one, other, MINI]


def test_which_catalogue_a_folder_gives(tmp_path):
    def found(catalogue):
        return locate(ShopSettings(data_dir=tmp_path, catalogue=catalogue)).listings.name

    shutil.copytree(MINI, tmp_path, dirs_exist_ok=True)
    assert found("auto") == "items_shuffle.json"
    with pytest.raises(InputError, match=f"has no {LISTINGS} and no {NOTES}"):
        found("small")
    write_shop(tmp_path / "small", [MUG])
    assert [found("auto"), found("small"), found("full")] == [LISTINGS, LISTINGS, "items_shuffle.json"]


def test_a_wrong_folder_is_named_with_its_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("RAGEN_WEBSHOP_DIR", str(tmp_path / "gone"))
    with pytest.raises(InputError, match=r"RAGEN_WEBSHOP_DIR: cannot list .*gone"):
        locate(ShopSettings())
    with pytest.raises(InputError, match=r"(?s)data_dir: .* has no items_human_ins.json.*drive.google.com"):
        shop_in(write_shop(tmp_path, [MUG]), goals="human")
