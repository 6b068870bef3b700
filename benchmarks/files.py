"""How reading grows with a file's size, and how well BM25 searches in other scripts.

python benchmarks/files.py scale --scratch FOLDER
python benchmarks/files.py recall FOLDER...     # each with the HTML of one translation of the Debian FAQ
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from statistics import fmean

from ragen_tasks.data.questions.reading import read_questions
from ragen_tasks.envs.games.sokoban.xsb import read_levels
from ragen_tasks.retrieval import BM25Retriever, Passage
from ragen_tasks.retrieval.corpus import open_corpus

#: The usual size of each kind of input, in rows, documents or levels.
USUAL = {
    **dict.fromkeys(("questions.jsonl", "questions.json", "questions.csv", "questions.xlsx"), 10_000),
    **dict.fromkeys(("corpus.jsonl", "corpus.csv", "corpus.parquet"), 20_000),
    "documents": 1000,
    "levels.xsb": 1000,
}
#: Model-written questions on 40 random sections of debian-faq-zh-cn 11.1, each written with its section in view.
WRITTEN = Path(__file__).with_name("faq_questions_zh.tsv")
OUTSIDE_THE_ANSWER = (["titlepage"], ["section"])


def write(path, count):
    rng = Random(0)
    vocabulary = [f"w{number}" for number in range(5000)]

    def words(number):
        return " ".join(rng.choices(vocabulary, k=number))

    if path.stem == "levels":
        return path.write_text("#######\n#@ $ .#\n#  *  #\n#######\n\n" * count)
    if path.stem == "documents":
        path.mkdir(exist_ok=True)
        for number in range(count):
            (path / f"{number}.md").write_text("".join(f"## {words(2)}\n{words(150)}\n" for _ in range(5)))
        return None
    sizes = {"question": 15, "answer": 2} if path.stem == "questions" else {"title": 2, "text": 80}
    rows = [{name: words(size) for name, size in sizes.items()} for _ in range(count)]
    return write_table(path, rows)


def write_table(path, rows):
    import pyarrow.parquet
    import xlsxwriter

    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate(cells):
                sheet.write_row(number, 0, row)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(cells)
    else:
        path.write_text(json.dumps({"data": rows}) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def read(args):
    """CPU seconds and the growth of peak memory, in a process of its own."""
    import pyarrow.parquet  # noqa: F401  # not part of the cost of reading

    reader = {"questions": read_questions, "levels": read_levels}.get(args.path.stem, open_corpus)
    before, start = peak_megabytes(), time.process_time()
    reader(args.path)
    print(json.dumps([time.process_time() - start, peak_megabytes() - before]))


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def scale(args):
    print("| Input | Usual size | Seconds | At ten times | MB | At ten times |\n|---|---|---|---|---|---|")
    for name, usual in USUAL.items():
        costs = []
        for count in (usual, 10 * usual):
            (folder := args.scratch / str(count)).mkdir(parents=True, exist_ok=True)
            write(folder / name, count)
            env = os.environ | {"RAGEN_CACHE_DIR": str(args.scratch / "cache")}
            command = [sys.executable, __file__, "read", folder / name]
            costs.append(json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout))
        (seconds, memory), (more_seconds, more_memory) = costs
        print(f"| {name} | {usual:,} | {seconds:.2f} | {more_seconds:.1f} | {memory:.0f} | {more_memory:.0f} |")


def faq(folder):
    """Each section's heading, which is a question, and its text without the heading."""
    from bs4 import BeautifulSoup

    for page in sorted(folder.glob("*.html")):
        for section in BeautifulSoup(page.read_bytes(), "html.parser").select("div.section"):
            heading = re.sub(r"^[\d.\s]+", "", section.select_one(".title").get_text())
            parts = (part for part in section.find_all(recursive=False) if part.get("class") not in OUTSIDE_THE_ANSWER)
            if text := " ".join(part.get_text() for part in parts).strip():
                yield heading, text


def recall(args):
    print("| Folder | Queries | Number | english | any_script |\n|---|---|---|---|---|")
    for folder in args.folders:
        headings, texts = zip(*dict.fromkeys(faq(folder)), strict=True)  # links repeat some pages
        passages = [Passage("", text) for text in texts]
        query_sets = {"headings": list(enumerate(headings))}
        if folder.name == "zh-cn":
            with WRITTEN.open(encoding="utf-8") as file:
                rows = csv.DictReader(file, delimiter="\t")
                query_sets["written"] = [(int(row["section"]), row["question"]) for row in rows]
        for name, queries in query_sets.items():
            shares = [found_share(BM25Retriever(passages, terms), queries) for terms in ("english", "any_script")]
            print(f"| {folder.name} | {name} | {len(queries)} | {shares[0]:.2f} | {shares[1]:.2f} |")


def found_share(retriever, queries):
    """Recall@3 of pairs of a passage's number and a query."""
    return fmean(row in [hit.row for hit in retriever.rank([query], 3)[0]] for row, query in queries)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("scale").add_argument("--scratch", type=Path, required=True)
    commands.add_parser("read").add_argument("path", type=Path)
    commands.add_parser("recall").add_argument("folders", type=Path, nargs="+")
    args = parser.parse_args()
    {"scale": scale, "read": read, "recall": recall}[args.command](args)


if __name__ == "__main__":
    main()
