"""The store: a catalogue with its index and goals, built once in the cache and then shared by every process.

    stores-v1/<hash of the sources' paths>/<hash of their sizes and times>/

A store appears whole, by a rename. Its manifest lists the size of each file, so a damaged one is built again.
"""

import hashlib
import json
import shutil
from pathlib import Path

from ragen_tasks.data.cache import cache_folder, file_stamp, writing_in
from ragen_tasks.envs.games.webshop.catalogue import write_catalogue
from ragen_tasks.envs.games.webshop.goals import GoalWriter
from ragen_tasks.envs.games.webshop.records import read_products
from ragen_tasks.envs.games.webshop.search import IndexWriter
from ragen_tasks.utils.atomic import replacing

#: Raise it when what is stored changes: the files, the cleaning of products, the terms or the draws.
FORMAT_VERSION = 1

_MANIFEST = "manifest.json"


def ensure_store(listings: Path, annotations: Path) -> Path:
    """The folder of the store for these files as they are now."""
    home = cache_folder("webshop") / f"stores-v{FORMAT_VERSION}" / _hash([str(listings), str(annotations)])
    folder = home / _hash([file_stamp(listings), file_stamp(annotations)])
    if not _is_whole(folder):
        with writing_in(home):
            if not _is_whole(folder):
                _replace_stores(folder, listings, annotations)
    return folder


def _replace_stores(folder: Path, listings: Path, annotations: Path) -> None:
    for stale in folder.parent.glob("*/"):  # of earlier contents, or of a killed build; readers keep their mapped files
        shutil.rmtree(stale, ignore_errors=True)
    with replacing(folder) as draft:
        draft.mkdir()
        _build(draft, listings, annotations)


def _build(folder: Path, listings: Path, annotations: Path) -> None:
    index, goals = IndexWriter(), GoalWriter(listings)
    for product in write_catalogue(folder, read_products(listings, annotations)):
        index.add(product)
        goals.add(product)
    goals.write(folder)
    index.write(folder)
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    manifest = {"format_version": FORMAT_VERSION, "sources": [str(listings), str(annotations)], "sizes": sizes}
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1))


def _is_whole(folder: Path) -> bool:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        sizes_hold = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
        return manifest["format_version"] == FORMAT_VERSION and sizes_hold
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
