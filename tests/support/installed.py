"""What a user has after `pip install`, made of links to the packages of this environment."""

from importlib.metadata import distribution

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def dependencies(requirement):
    """The names of the distributions that it brings, at any depth."""
    seen, waiting = set(), [Requirement(requirement)]
    while waiting:
        wanted = waiting.pop()
        new = {(canonicalize_name(wanted.name), extra) for extra in ("", *wanted.extras)} - seen
        seen |= new
        for name, extra in new:
            needs = map(Requirement, distribution(name).requires or [])
            waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen} - {Requirement(requirement).name}


def link_dependencies(requirement, folder):
    folder.mkdir()
    for own in map(distribution, dependencies(requirement)):
        for top in {file.parts[0] for file in own.files} - {"..", "__pycache__"}:
            if not (folder / top).is_symlink():
                (folder / top).symlink_to(own.locate_file(top))
