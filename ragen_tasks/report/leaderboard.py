"""Ranking verified entries, and writing the site."""

import shlex
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from pydantic import Field

from ragen_tasks.data.text import read_jsonl
from ragen_tasks.errors import InputError
from ragen_tasks.leaderboard.entry import Entry, TaskResult, entry_folders
from ragen_tasks.leaderboard.protocol import Protocol
from ragen_tasks.leaderboard.verify import ABOVE_THE_CEILING, CANNOT_PROVE, Verified, verify
from ragen_tasks.report.pages import is_ours, render, render_page, write_pages
from ragen_tasks.report.runs import entry_run
from ragen_tasks.report.viewer import cards_of, render_report
from ragen_tasks.results.played import Played
from ragen_tasks.results.spool import Spool
from ragen_tasks.results.stats import Estimate, paired_difference
from ragen_tasks.settings.keys import Settings
from ragen_tasks.spec import description_of, shipped_groups, shipped_tasks

PUBLISHED_FILE, TABLE_FILE = "published.jsonl", "leaderboard.md"

#: What the words in tasks' names mean.
VARIANTS = {
    "heldout": "The arms have names that training never shows, so only their meaning can tell which is better.",
    "reversed": "The arms' names are swapped, so that their meaning misleads.",
    "paper": "The limits are those of the task's paper.",
}


class PaperFigure(Settings):
    """A figure from a paper, which nobody can replay."""

    task: str  # the built-in task that is nearest to its protocol
    model: str
    success: float = Field(ge=0, le=100)  # in percent
    source: str


class Standing(NamedTuple):
    """One entry on one task."""

    rank: int
    entry: Entry
    result: TaskResult
    played: Played
    success: Estimate
    tied: list[str]  # the entries that a paired test cannot tell from this one
    link: str | None  # to its episodes


class Ranking(NamedTuple):
    """One task's ranking."""

    task: str
    about: str
    limits: str
    rollouts: int  # the protocol's
    bound_labels: tuple[str, str]
    floor: float | None
    ceiling: float | None
    rows: list[Standing]


def write_leaderboard(folder: Path, out: Path, repository: str | None = None) -> None:
    """Verify the entries in `folder`, and write the site and the Markdown table into `out`.

    `repository` is the address to which the site sends those who want to submit.
    """
    if repository and not repository.startswith(("https://", "http://")):
        raise InputError(f"--repository: give an address that starts with https://, not {repository!r}.")
    published = _published(folder / PUBLISHED_FILE)
    open_protocol, spool = cache(Protocol), Spool()
    entries = [verify(inner, open_protocol, spool) for inner in entry_folders(folder)]
    groups = shipped_groups()
    order = dict.fromkeys([*groups["ragen"], *groups["ragen_paper"], *shipped_tasks()])
    tables = [
        rank(open_protocol(task), own) for task in order if (own := [one for one in entries if task in one.tasks])
    ]

    values = {"tables": tables, "published": published, "cannot_prove": CANNOT_PROVE, "variants": VARIANTS}
    about = {"entries": [one.entry for one in entries], "repository": repository, "impossible": ABOVE_THE_CEILING}
    about |= {"clone": repository and shlex.join(["git", "clone", repository, "ragen-agent-eval"])}
    pages = {
        out / "index.html": render_page(
            "leaderboard.html", ["bar.js", "sort.js"], title="Leaderboard", **about, **values
        ),
        out / TABLE_FILE: render("leaderboard.md", **values),
    }
    for verified in entries:
        shown = {task: own for task, own in verified.tasks.items() if not open_protocol(task).spec.needs_catalogue()}
        if shown:  # the site is public, and a catalogue's text is other people's
            run = entry_run(verified)._replace(tasks=shown)
            pages[out / _page_of(verified)] = render_report([run], cards_of([run]), "../index.html")
    write_pages(pages)
    for page in (out / "entries").glob("*.html"):
        if page not in pages and page.is_file() and is_ours(page):  # its entry was removed
            page.unlink()


def rank(protocol: Protocol, entries: Sequence[Verified]) -> Ranking:
    """An entry's rank is 1 plus the number of entries that a paired test puts above it."""
    task, rows = protocol.name, []
    for own in entries:
        played, above, tied = own.tasks[task], 0, []
        for other in (other for other in entries if other is not own):
            if other.entry.name == own.entry.name:
                raise InputError(
                    f"{own.folder} and {other.folder} both enter {own.entry.name!r} for {task}. Rename one."
                )
            difference = paired_difference(other.tasks[task].rates, played.rates)
            assert difference  # both played every instance
            above += difference.separable and difference.mean > 0
            tied += [] if difference.separable else [other.entry.name]
        success = played.success()
        assert success  # in an entry, every episode has a score
        link = None if protocol.spec.needs_catalogue() else f"{quote(_page_of(own))}#task={task}"
        rows.append(Standing(1 + above, own.entry, own.entry.tasks[task], played, success, tied, link))
    rows.sort(key=lambda row: (row.rank, -row.success.mean, row.entry.name))
    spec, floor, ceiling = protocol.spec, played.mean("success_floor"), played.mean("success_ceiling")
    about = f"{description_of(task)} {spec.about}".strip()
    return Ranking(task, about, _limits(protocol), spec.rollouts, spec.bound_labels, floor, ceiling, rows)


def _page_of(verified: Verified) -> str:
    return f"entries/{verified.folder.resolve().name}.html"


def _limits(protocol: Protocol) -> str:
    spec, catalogue = protocol.spec, protocol.catalogue
    parts = [f"Version {spec.version}", f"{len(protocol.instances)} instances", *spec.limits_in_words()]
    if catalogue:
        parts.insert(2, f"{catalogue['products']:,} products")
    return ", ".join([*parts, f"{spec.max_tokens:,} tokens a reply", f"temperature {spec.temperature:g}"])


def _published(path: Path) -> list[PaperFigure]:
    return [PaperFigure.parse(row, place) for place, row in read_jsonl(path)] if path.exists() else []
