"""Recall, latency and memory of the retrievers, as Markdown rows. Times are the process's CPU time; Linux only.

OMP_NUM_THREADS=1 python benchmarks/retrieval.py CORPUS INDEX QUESTIONS... --scratch FOLDER [--generate 1000000]

INDEX is a folder from `verl-ext index CORPUS`. Each build and search is measured in a process of its own.
"""

import argparse
import multiprocessing
import random
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import numpy as np

from ragen_tasks.data.questions.reading import read_questions
from ragen_tasks.envs.qa.results import support_recall
from ragen_tasks.retrieval import BM25Retriever, Corpus, Passage
from ragen_tasks.retrieval.build import build_structure
from ragen_tasks.retrieval.dense import CANDIDATES, approximate_search, exact_search, nearest, read_faiss
from ragen_tasks.retrieval.encoder import Encoder
from ragen_tasks.retrieval.store import VECTORS, Manifest, structure_path

TOP_K, BATCH, SINGLES = 5, 128, 20
SWEEPS = {"flat": [None], "ivfpq": [16, 64, 256], "hnsw": [32, 128, 512]}  # nprobe, ef_search


def alone(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def private_mb():
    """Memory that is this process's own, without mapped files."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def timed(search, queries):
    """The results, and the milliseconds a query when asked singly and in batches."""
    start = time.process_time()
    found = [hits for at in range(0, len(queries), BATCH) for hits in search(queries[at : at + BATCH])]
    middle = time.process_time()
    for at in range(SINGLES):
        search(queries[at : at + 1])
    return found, (time.process_time() - middle) * 1000 / SINGLES, (middle - start) * 1000 / len(queries)


def encode(encoder, questions):
    found, single, batched = timed(Encoder(encoder).queries, questions)
    print(f"Encoding a query: {single:.1f} ms singly, {batched:.1f} ms in a batch; {private_mb():.0f} private MB")
    return np.array(found)


def bm25(corpus, questions):
    before = private_mb()
    retriever = BM25Retriever(Corpus(corpus))
    found, single, batched = timed(lambda batch: retriever.rank(batch, TOP_K), questions)
    return [[hit.row for hit in hits] for hits in found], f"{single:.2f} | {batched:.2f} | {private_mb() - before:.0f}"


def mapped(path, dimension):
    return np.memmap(path, dtype="<f4", mode="r").reshape(-1, dimension)


def build(vectors, dimension, kind, path):
    start, verb = time.process_time(), "Finishing" if path.exists() else "Building"
    build_structure(mapped(vectors, dimension), kind, path)
    print(f"{verb} {kind}: {time.process_time() - start:.0f} s, {path.stat().st_size / 1e6:.1f} MB")


def dense(vectors, kind, path, queries):
    before = private_mb()
    vectors, index = mapped(vectors, queries.shape[1]), None if kind == "flat" else read_faiss(path)
    rows = []
    for setting in SWEEPS[kind]:
        search = exact_search(vectors, "cpu") if index is None else approximate_search(index, setting, setting)[0]

        def rank(batch, search=search):
            return nearest(search, batch, TOP_K, vectors, CANDIDATES[kind])

        rank(queries[:BATCH])  # to map the pages
        found, single, batched = timed(rank, queries)
        cost = f"{single:.2f} | {batched:.2f} | {private_mb() - before:.0f}"
        rows.append((f"{kind} {setting or ''}".strip(), [[hit.row for hit in hits] for hits in found], cost))
    return rows


def generate(real, count, path):
    """Unit vectors with the real ones' mean and covariance: half of each is a real vector, and half is noise."""
    rng, mean = np.random.default_rng(0), real.mean(axis=0)
    centred = real - mean
    _, scales, axes = np.linalg.svd(centred / np.sqrt(len(real)), full_matrices=False)
    with path.open("wb") as file:
        for start in range(0, count, 50_000):
            size = min(50_000, count - start)
            noise = (rng.standard_normal((size, len(scales)), dtype=np.float32) * scales) @ axes
            block = mean + (centred[rng.integers(len(real), size=size)] + noise) / np.sqrt(2)
            file.write((block / np.linalg.norm(block, axis=1, keepdims=True)).astype("<f4").tobytes())


def compare(vectors, queries, folder):
    """For each index and setting: its name, what it found, its share of the exact top 5, and its costs."""
    folder.mkdir(parents=True, exist_ok=True)
    exact = None
    for kind in SWEEPS:
        path = structure_path(folder, kind)
        if kind != "flat":
            alone(build, vectors, queries.shape[1], kind, path)
        for name, found, cost in alone(dense, vectors, kind, path, queries):
            exact = exact or found
            yield name, found, fmean(len({*a} & {*b}) / TOP_K for a, b in zip(found, exact, strict=True)), cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("index", type=Path)
    parser.add_argument("questions", type=Path, nargs="+", help="files that label their supporting passages")
    parser.add_argument("--scratch", type=Path, required=True, help="keeps the indexes and vectors between runs")
    parser.add_argument("--generate", type=int, help="search this many generated vectors instead, with 512 questions")
    args = parser.parse_args()

    corpus, manifest = Corpus(args.corpus), Manifest.read(args.index)
    manifest.check_corpus(corpus, args.index)
    labelled = [(path.stem, question) for path in args.questions for question in read_questions(path)]
    texts = [question["question"] for _, question in labelled]
    if args.generate:
        texts = random.Random(0).sample(texts, min(512, len(texts)))
    queries = alone(encode, manifest.encoder, texts)

    if args.generate:
        folder = args.scratch / f"generated-{args.generate}"
        if not folder.exists():
            folder.mkdir(parents=True)
            generate(np.array(manifest.vectors(args.index)), args.generate, folder / VECTORS)
        print("| Index | Exact top 5 found | ms singly | ms in a batch | Private MB |")
        for name, _, agreement, cost in compare(folder / VECTORS, queries, folder):
            print(f"| {name} | {agreement:.3f} | {cost} |", flush=True)
        return

    def recalls(found):
        by_set = {"all": []}
        for (stem, question), rows in zip(labelled, found, strict=True):
            recall = support_recall([Passage(*pair) for pair in question["supporting"]], [corpus[row] for row in rows])
            for name in ("all", stem.partition("_")[0]):
                by_set.setdefault(name, []).append(recall)
        return ", ".join(f"{name} ({len(values)}) {fmean(values):.3f}" for name, values in by_set.items())

    print("| Retriever | Recall@5 | Exact top 5 found | ms singly | ms in a batch | Private MB |")
    alone(bm25, args.corpus, texts[:SINGLES])  # fills the cache
    found, cost = alone(bm25, args.corpus, texts)
    print(f"| bm25 | {recalls(found)} | | {cost} |")
    for name, found, agreement, cost in compare(args.index / VECTORS, queries, args.scratch / "real"):
        print(f"| {name} | {recalls(found)} | {agreement:.3f} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
