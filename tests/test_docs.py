"""Rules for the manual."""

import re
import subprocess
import sys

from support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def without_code(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", without_code(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", without_code(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []


def test_the_guides_are_short():
    guides = ["quick-start", "concepts", "evaluate", "train", "extend", "migrate", "architecture"]
    assert sum(len((ROOT / f"docs/{name}.md").read_text().split()) for name in guides) <= 9000


def test_the_tables_of_keys_are_those_of_the_declarations():
    done = subprocess.run([sys.executable, ROOT / "scripts/key-tables", "--check"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
