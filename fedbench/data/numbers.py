"""Numbers as people write them: 1234.5, 1 234,5, 1,234.50, $12, 15%, or a word for "missing"."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from fedbench.data.delimited import Sheet
from fedbench.errors import InputError

MISSING = {"", "na", "n/a", "nan", "null", "none", "?", "-", "–", ".", "#n/a", "#na", "<na>"}
_GAP = " \u00a0\u202f\u2009'’"
_ORNAMENTS = str.maketrans({"−": "-"} | dict.fromkeys("$€£¥"))
_PLAIN = re.compile(r"[-+]?\d{1,300}", re.ASCII)


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group}{_GAP}]\d{{3}})+"
    digits = rf"(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"([-+]?) ?((?:{digits})(?:e[-+]?\d+)?)[{_GAP}]?(%?)", re.ASCII | re.I)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_missing(cell: str) -> bool:
    """Whether a cell says that there is no value."""
    return cell.casefold() in MISSING


@dataclass(frozen=True)
class Notation:
    """How one file writes its numbers."""

    decimal: str = "."
    #: If the point was only presumed: the message that asks for the mark.
    doubt: str = ""

    @classmethod
    def of(cls, sheet: Sheet, columns: Iterable[int], advice: str) -> "Notation":
        """Take the mark from the first cell that allows only one.

        `1,234` alone is refused. So is `1.234`, unless commas separate the cells.
        """
        point, comma, doubts = cls("."), cls(","), dict[str, str]()
        for j in columns:
            for row in sheet.rows:
                if "," in (cell := row.cells[j]) or "." in cell:
                    fits = [n for n in (point, comma) if n.parse(cell) is not None]
                    if len(fits) == 1:
                        return fits[0]
                    if fits and (mark := "comma" if "," in cell else "point") not in doubts:
                        doubts[mark] = (
                            f"{sheet.path}, line {row.line}: the {mark} in {cell} "
                            f"may mark decimals or thousands. {advice}"
                        )
        if doubt := doubts.get("comma") or (sheet.separator != "," and doubts.get("point")):
            raise InputError(doubt)
        return cls(".", doubts.get("point", ""))

    @classmethod
    def could_be_number(cls, cell: str) -> bool:
        """Whether a cell is a number with either mark."""
        return any(cls(mark).parse(cell) is not None for mark in _PATTERNS)

    def parse(self, cell: str) -> float | None:
        """Return the number in `cell`, or None."""
        if _PLAIN.fullmatch(cell):
            return float(cell)
        cell = cell.translate(_ORNAMENTS).strip()
        if cell.startswith("(") and cell.endswith(")"):  # an accountant's minus
            cell = f"-{cell[1:-1]}"
        if not (found := _PATTERNS[self.decimal].fullmatch(cell)):
            return None
        sign, digits, percent = found.groups()
        bare = re.sub(rf"[^-+\deE{self.decimal}]", "", digits).replace(",", ".")
        return float(sign + bare) / (100 if percent else 1)

    def column(self, sheet: Sheet, j: int, advice: str = "") -> list[float]:
        """Return column `j`, with NaN for what is missing."""
        values = []
        for row in sheet.rows:
            value = math.nan if is_missing(cell := row.cells[j]) else self.parse(cell)
            if value is None or abs(value) > 1e150:
                raise InputError(
                    f"{sheet.path}, line {row.line}, column {j + 1}: {cell[:60]!r} is not a "
                    f"finite number with the decimal mark {self.decimal!r}.{advice}"
                )
            values.append(value)
        return values
