"""Time and memory of building and using WebShop's store, on generated catalogues.

    python benchmarks/webshop_scale.py 10000 100000 1000000

A million products need about 8 GB in the temporary folder. Each figure comes from a new process. Times are its CPU
time, so that other work on the machine counts for little.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from ragen_tasks.envs.games.webshop.shop import Shop, open_shop
from ragen_tasks.envs.games.webshop.sources import ShopSettings, locate

VOCABULARY = 3_000_000


def generate(folder: Path, products: int) -> None:
    """Shaped like the real files: 4.6 kB, 110 indexed words and 7 goals a product. Words follow Zipf's law."""
    rng = np.random.default_rng(0)
    chances = np.cumsum(1 / np.arange(3, VOCABULARY + 3) ** 1.15)
    letters = str.maketrans("0123456789", "aeoklmnprt")
    vocabulary = [f"w{number}".translate(letters) for number in range(VOCABULARY)]
    with (folder / "items_shuffle.json").open("w") as listings, (folder / "items_ins_v2.json").open("w") as notes:
        for number in range(products):
            words = [vocabulary[at] for at in chances.searchsorted(rng.random(230) * chances[-1]).tolist()]
            asin, options = f"G{number:09}", {"Color": words[220:226], "Size": words[226:230]}
            listing = {
                "asin": asin,
                "name": " ".join(words[:20]),
                "full_description": " ".join(words[20:90]),
                "small_description": [" ".join(words[at : at + 20]) for at in range(90, 210, 20)],
                "pricing": f"${number % 200}.99",
                "product_category": " \u203a ".join(words[210:214]),
                "query": words[214],
                "customization_options": {
                    name: [{"value": value, "is_selected": False, "url": "u" * 60} for value in values]
                    for name, values in options.items()
                    if number % 3
                },
                "product_information": {f"detail {at}": "d" * 70 for at in range(29)},
            }
            note: dict[str, object] = {"attributes": words[215:220]}
            if number % 5 < 2:
                note |= {"instruction": f"Find me {' '.join(words[:12])}", "instruction_attributes": words[215:217]}
            listings.write(("," if number else "[") + json.dumps(listing))
            notes.write(("," if number else "{") + f'"{asin}": {json.dumps(note)}')
        listings.write("]")
        notes.write("}")


def _open(folder: Path) -> Shop:
    return open_shop(locate(ShopSettings(data_dir=folder)))


def build(folder: Path) -> dict[str, float]:
    start = time.process_time()
    shop = _open(folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux gives KiB
    return {"goals": len(shop.goals), "build s": time.process_time() - start, "peak GiB": peak}


def use(folder: Path) -> dict[str, float]:
    before, start = _own_mib(), time.process_time()
    shop = _open(folder)
    opening, searches = time.process_time() - start, []
    for number in shop.goals.numbers("ragen").values():
        instruction, start = shop.goals.goal(number).instruction, time.process_time()
        shop.index.search(instruction)
        searches.append(time.process_time() - start)
    return {"open ms": 1000 * opening, "search ms": 1000 * statistics.median(searches), "own MiB": _own_mib() - before}


def _own_mib() -> float:
    """Resident memory, less the mapped files that processes share."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * resource.getpagesize() / 2**20


def _apart(job: Callable[..., dict[str, float] | None], *arguments: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result() or {}


def _gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*")) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("products", type=int, nargs="+")
    for products in parser.parse_args().products:
        with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
            os.environ["RAGEN_CACHE_DIR"] = cache
            _apart(generate, Path(data), products)
            figures = _apart(build, Path(data)) | _apart(use, Path(data))
            figures |= {"source GB": _gigabytes(Path(data)), "store GB": _gigabytes(Path(cache))}
            shown = (f"{name} {round(value, 2):,}" for name, value in figures.items())
            print(f"{products:,} products: {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
