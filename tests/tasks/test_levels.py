import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.envs.games.sokoban.xsb import MAX_FILE_BYTES, read_levels
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import reference_path

CLEAN = "  ####\n###  #\n#@$ .#\n######\n\n#####\n#+$ #\n# * #\n#####\n"
LEVELS = [["######", "###  #", "#@$ .#", "######"], ["#####", "#+$ #", "# * #", "#####"]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("levels") / "mine.xsb"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding, errors="replace"))
        return read_levels(path)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(" ", "-"),
        textwrap.indent(CLEAN, "\t"),
        CLEAN.replace(" ", "_").replace("\n", "  \n"),
        CLEAN.replace("\n\n", "\n; 2\n"),
        CLEAN.replace("\n\n", "\nTitle: #1. A *first* try\nAuthor: me@example.org\n----------\n'Two'\n"),
        CLEAN.replace("#@$ .#", "#@$ .#  ; push right"),
        f"##########\n# My set #\n##########\n\n# A comment.\n#1\n:: v1.0\n\n* * *\n\n{CLEAN}\n\nSolution: rRR\n",
        f"Comment:\nA level of mine:\n#####\n#@$.#\nis too easy.\nComment-End:\n{CLEAN}",
        CLEAN.replace("#@$ .#", "#pb .#").replace("#+$ #\n# * #", "#Pb #\n# B #"),
    ],
)
def test_files_as_people_save_them(read, text):
    assert read(text) == LEVELS


@pytest.mark.parametrize(("author", "encoding"), [("François", "latin-1"), ("François", "utf-16"), ("亖林", "gbk")])
def test_a_title_in_another_encoding(read, author, encoding):
    assert read(f"Author: {author}\n{CLEAN}", encoding) == LEVELS


def as_slc(levels):
    spelt = ("".join(f"<L>{row}</L>" for row in level.splitlines()) for level in levels.split("\n\n"))
    body = "".join(f'<Level Id="L{number}">{rows}</Level>' for number, rows in enumerate(spelt))
    return f'<?xml version="1.0" encoding="ISO-8859-1"?><SokobanLevels xmlns="x"><Title>é</Title>{body}</SokobanLevels>'


def test_an_slc_collection(read):
    assert read(as_slc(CLEAN), "latin-1") == LEVELS
    with pytest.raises(InputError, match=r"(?s)level 1 \(Id 'L0'\): 'x' in column 1.*level 2 .*one player"):
        read(as_slc(CLEAN.replace("#@", "x@").replace("+", ".")))
    with pytest.raises(InputError, match=r"not a valid \.slc collection"):
        read(as_slc(CLEAN)[:-5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("; nothing", "holds no level"),
        (CLEAN.replace("$ .", "$x."), "line 3: 'x' in column 4"),
        (CLEAN.replace("###  #", "### x#"), "line 2: 'x' in column 5"),
        (CLEAN.replace("###  #", "###\t#"), r"line 2: '\t' in column 4"),
        (CLEAN.replace("#@$ .#", "#P_XO#"), "line 3: 'X' in column 4"),
        (CLEAN.replace("#@$ .#", "#@$ ."), "lines 1 to 4: walls do not enclose it"),
        (CLEAN.replace("\n", "\n\n"), "a blank line"),
        (CLEAN.replace("#@$ .#", "#@$$.#"), "lines 1 to 4: A Sokoban board needs one player"),
        (CLEAN.replace("\n\n", "\n"), "2 players"),
        (CLEAN + "\n#####\n#@X #\n# O #\n#####", "line 12: 'X' in column 3"),
        (CLEAN + '\n"#####",\n"#@$.#",\n"#####"', "line 12: '\"' in column 1"),
        (CLEAN + "\nXXXXX\nX@$.X\nXXXXX", "line 12: 'X' in column 1"),
        (CLEAN + "\n5#|#@$.#|5#", "line 11: this level is run-length encoded"),
        ("#@$." + " " * 100 + "#", "the limit is 100"),
        (" " * (MAX_FILE_BYTES + 1), "Split it"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_names_the_file_and_the_line(read, text, message):
    with pytest.raises(InputError, match=f"mine.xsb.*{re.escape(message)}"):
        read(text)


@given(st.integers(0, len(CLEAN) - 1), st.sampled_from("0x;\n\t #") | st.characters(exclude_categories=["Cs"]))
def test_one_wrong_character_never_loses_a_level_silently(read, at, character):
    try:
        levels = read(CLEAN[:at] + character + CLEAN[at + 1 :])
    except InputError:
        return
    assert len(levels) == 2


def test_boxoban():
    path = reference_path("boxoban/unfiltered-test-000.txt")
    task = load_spec("ragen_sokoban", {"env": {"levels": path}}).open()
    boards = [instance["board"] for instance in task.instances("validation")]
    assert boards == [level.strip("\n").split("\n")[1:] for level in path.read_text().split(";")[1:]]
    assert len(boards) == 1000
