"""Print sheets on the console, or as Markdown or HTML, with users' text escaped."""

import base64
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedbench.reporting.sheets import Cell, Sheet

_ASCII = str.maketrans({"±": "+/-", "–": "-", "≥": ">=", "Δ": "d", "†": "+", "‡": "++"})
_ASCII |= str.maketrans({"ε": "epsilon", "δ": "delta"})


def print_sheet(sheet: Sheet) -> None:
    """Print a sheet. One that is too wide for the terminal comes in parts."""
    console = _console()
    lines = [[_text(title, console) for title in sheet.titles]]
    lines += [[_text(c.text + c.marks, console, c.rank) for c in line] for line in sheet.lines]
    caption = sheet.caption
    if not console.is_terminal:  # A file or a pipe shows no bold or underlined text.
        caption = re.sub(
            r" (In each \w+, t|T)he best mean is bold.*|; bold is p < 0\.05", "", caption
        )
    console.print()
    console.print(_text(sheet.title, console), style="bold", soft_wrap=True)
    console.print(_text(caption, console), soft_wrap=True)
    for part in _parts(list(zip(*lines, strict=True)), sheet.names, console.width):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for index, column in enumerate(part):
            table.add_column(
                column[0], justify="left" if index < sheet.names else "right", overflow="fold"
            )
        for line in list(zip(*part, strict=True))[1:]:
            table.add_row(*line)
        console.print()
        console.print(table)
    print_lines(sheet.notes)


def print_lines(lines: list[str]) -> None:
    """Print a paragraph of plain lines, if there are any."""
    console = _console()
    for line in ["", *lines] if lines else []:
        console.print(_text(line, console), soft_wrap=True)


def _console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=10_000)


def _text(text: str, console: Console, rank: int = 0) -> Text:
    """Wrap text so that rich finds no markup in it. Without Unicode, spell out our symbols."""
    text = text if console.encoding.startswith("utf") else text.translate(_ASCII)
    return Text.assemble((text, ("none", "bold", "underline")[rank]))


def _parts(columns: list[Sequence[Text]], names: int, width: int) -> Iterator[list[Sequence[Text]]]:
    """Split the columns into tables that fit, since rich would wrap or cut off the numbers.

    Each part begins with the first `names` columns.
    """
    widths = [max(text.cell_len for text in column) + 2 for column in columns]
    part, used = columns[:names], sum(widths[:names])
    for column, needed in zip(columns[names:], widths[names:], strict=True):
        if len(part) > names and used + needed > width:
            yield part
            part, used = columns[:names], sum(widths[:names])
        part.append(column)
        used += needed
    yield part


def markdown(sheets: list[Sheet], remarks: list[str]) -> str:
    """Return the sheets as pipe tables."""

    def entry(cell: Cell) -> str:
        form = ("{}", "**{}**", "<ins>{}</ins>")[cell.rank]
        return form.format(_markdown(cell.text)) + _markdown(cell.marks)

    blocks = []
    for sheet in sheets:
        rule = [":--"] * sheet.names + ["--:"] * (len(sheet.header) - sheet.names)
        lines = [map(_markdown, sheet.titles), rule, *(map(entry, line) for line in sheet.lines)]
        blocks += [f"## {_markdown(sheet.title)}", _markdown(sheet.caption)]
        blocks += ["\n".join(f"| {' | '.join(line)} |" for line in lines)]
        blocks += map(_markdown, sheet.notes)
    if remarks:
        blocks += ["## Notes on the runs", "\n".join(f"- {_markdown(text)}" for text in remarks)]
    return "\n\n".join(blocks) + "\n"


def _markdown(text: str) -> str:
    text = re.sub(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def html(**content: Any) -> str:
    """Return the page. It loads nothing: its pictures, style and script are in it."""
    environment = Environment(
        loader=PackageLoader("fedbench.reporting.output"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.tests["nan"] = math.isnan
    return environment.get_template("index.html").render(content)
