"""What `ragen-tasks` and `verl-ext` share."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from ragen_tasks.data.text import named_encoding, text_encoding
from ragen_tasks.errors import InputError, ServerError


def new_parser(name: str, description: str) -> tuple[ArgumentParser, Any]:
    """A parser, and what its commands are added to. Each command sets `run` to a function of its arguments."""
    strict: Any = partial(ArgumentParser, allow_abbrev=False)  # a later flag could make an abbreviation ambiguous
    parser = strict(name, description=description)
    parser.add_argument("--version", action="version", version=f"ragen-agent-eval {version('ragen-agent-eval')}")
    return parser, parser.add_subparsers(title="commands", required=True, metavar="COMMAND", parser_class=strict)


def add_encoding_flag(parser: ArgumentParser) -> None:
    """For a command that reads users' text files."""
    parser.add_argument("--encoding", type=text_encoding, help="of files that are not UTF-8, such as cp1252")


def run_command(parser: ArgumentParser, argv: Sequence[str] | None) -> int:
    """The exit status."""
    arguments = parser.parse_args(argv)
    try:
        with named_encoding(getattr(arguments, "encoding", None)):
            return arguments.run(arguments) or 0
    except (InputError, ServerError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would try to flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
