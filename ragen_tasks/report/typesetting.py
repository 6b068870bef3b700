"""A table as Markdown or as LaTeX."""

from collections.abc import Sequence
from typing import NamedTuple

#: Brackets and stars are in braces, since LaTeX would read one that starts a row as an argument of the `\\` before it.
_LATEX_TEXT = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_LATEX_MATH = str.maketrans({"±": r"\pm", "*": "^{*}", ",": "{,}", "(": r"\;[", ")": "]"})


class Numeric(str):
    """A cell of numbers that we formatted, such as "+1.5* (+0.2 to +2.8)". Any other cell is text, and is escaped."""


class Table(NamedTuple):
    """The first row holds the headings."""

    rows: Sequence[Sequence[str]]
    caption: Sequence[str]  # its lines. Those of a list start with "- "

    def markdown(self) -> str:
        """Padded, so that it can be read in a terminal."""
        cells = [[printable(cell).replace("|", r"\|") for cell in row] for row in self.rows]
        columns = []
        for texts, is_text in zip(zip(*cells, strict=True), self._text_columns(), strict=True):
            width = max(3, *map(len, texts))
            heading, *rest = (text.ljust(width) if is_text else text.rjust(width) for text in texts)
            columns.append([heading, ("-" if is_text else ":").rjust(width, "-"), *rest])
        lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
        return "\n".join([*lines, "", *map(printable, self.caption)])

    def latex(self) -> str:
        """A float that shrinks to the line's width if it must."""
        headings, *body = (f"    {' & '.join(map(_latex, row))} \\\\" for row in self.rows)
        alignment = "".join("l" if is_text else "r" for is_text in self._text_columns())
        caption = _latex(" ".join(line.removeprefix("- ") for line in self.caption))
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}",
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{caption}}}\smallskip",
            r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"  \begin{{tabular}}{{{alignment}}}",
            *(r"    \toprule", headings, r"    \midrule", *body, r"    \bottomrule"),
            r"  \end{tabular}}",
            r"\end{table}",
        ]
        return "\n".join(lines)

    def _text_columns(self) -> list[bool]:
        return [not any(isinstance(cell, Numeric) for cell in column) for column in zip(*self.rows, strict=True)]


def printable(text: str) -> str:
    """With a space for each line break or control character."""
    return "".join(character if character.isprintable() else " " for character in text)


def _latex(cell: str) -> str:
    if isinstance(cell, Numeric):
        return f"${cell.translate(_LATEX_MATH).replace(' to ', ', ')}$"
    return printable(cell).translate(_LATEX_TEXT).replace("--", "-{}-{}")
