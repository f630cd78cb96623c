"""Write sheets and figures as LaTeX floats, in ASCII, with users' text escaped."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from fedbench.reporting.sheets import Cell, Sheet

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},  # Special after \\, ! or ?.
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", '"': r"\texttt{\char34}"},
    **{"±": r"$\pm$", "≥": r"$\geq$", "×": r"$\times$", "µ": r"$\mu$"},
    # In text mode these can come from bitmap fonts, which publishers refuse.
    **{"†": r"$\dagger$", "‡": r"$\ddagger$", "§": r"$\mathsection$", "¶": r"$\mathparagraph$"},
}
_LATEX |= {"ε": r"$\varepsilon$", "∞": r"$\infty$", "≤": r"$\leq$", "−": "$-$", "…": r"\ldots{}"}
_LATEX |= {"‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}", "–": "--", "—": "{---}"}
_LETTERS = {"ß": "ss", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L", "æ": "ae", "Æ": "AE", "œ": "oe"}
_LATEX |= {letter: rf"\{name}{{}}" for letter, name in _LETTERS.items()}
#: Each combining accent, and the command that puts it on a letter.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306", "`'^~=u", strict=True))
_ACCENTS |= zip("\u0307\u0308\u030a\u030b\u030c\u0327", '."rHvc', strict=True)
_MOST_FLOATS = 18
#: About so many characters of a table fit into one column of a two-column paper.
_COLUMN_WIDTH = 64


def table(sheet: Sheet, name: str) -> str:
    """Return a booktabs float with the label `tab:NAME`. A wide one spans both columns."""
    texts = [sheet.header, *([cell.text for cell in line] for line in sheet.lines)]
    width = sum(max(map(len, column)) + 1 for column in zip(*texts, strict=True))
    float_ = "table" if width <= _COLUMN_WIDTH else "table*"
    alignment = "l" * sheet.names + "r" * (len(sheet.header) - sheet.names)
    lines = [
        r"% Needs \usepackage{booktabs}. With graphicx, a large table shrinks to fit.",
        r"\providecommand{\resizebox}[3]{#3}",
        rf"\begin{{{float_}}}[tp]",
        rf"\caption{{{escape(sheet.title)}. {escape(sheet.caption)}}}",
        rf"\label{{tab:{name}}}",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        # The rest of the page's height is for the caption and the notes.
        r"\resizebox{!}{\ifdim\height>0.7\textheight0.7\textheight\else\height\fi}{%",
        rf"\begin{{tabular}}[b]{{{alignment}}}",
        r"\toprule",
        *_group_titles(sheet.groups),
        " & ".join(map(escape, sheet.header)) + r" \\",
        *_body(sheet),
        r"\bottomrule",
        r"\end{tabular}}}",
        r"\par\smallskip\raggedright\scriptsize",
        *(escape(note) + r"\par" for note in sheet.notes),
        rf"\end{{{float_}}}",
    ]
    return "\n".join(lines) + "\n"


def figure(name: str, caption: str) -> str:
    """Return a float with the label `fig:NAME`, which shows `figures/NAME.pdf`."""
    lines = [
        r"% Needs \usepackage{graphicx}.",
        r"\begin{figure*}[tp]",
        r"\centering",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\includegraphics{{figures/{name}.pdf}}}}",
        rf"\caption{{{escape(caption)}}}",
        rf"\label{{fig:{name}}}",
        r"\end{figure*}",
    ]
    return "\n".join(lines) + "\n"


def joined(floats: Sequence[str]) -> str:
    """Put floats into one file. LaTeX stops with an error when too many wait for a page."""
    pages = (floats[i : i + _MOST_FLOATS] for i in range(0, len(floats), _MOST_FLOATS))
    return "\n\\clearpage\n\n".join("\n".join(page) for page in pages)


def escape(text: str) -> str:
    """Return LaTeX that prints `text`."""
    # Without braces between them, two hyphens would become a dash.
    pieces = re.split("(?<=-)(?=-)", text)
    return "{}".join("".join(map(_character, piece)) for piece in pieces)


def _group_titles(groups: list[str]) -> list[str]:
    """Return the line of titles that span several columns, and the rules under them."""
    titles, rules, first = [], [], 1
    for title, same in groupby(groups):
        count = len([*same])
        titles.append(rf"\multicolumn{{{count}}}{{c}}{{{escape(title)}}}")
        rules += [rf"\cmidrule(lr){{{first}-{first + count - 1}}}"] if title else []
        first += count
    return [" & ".join(titles) + r" \\", "".join(rules)] if groups else []


def _body(sheet: Sheet) -> Iterator[str]:
    """Yield the lines. With two columns of names, the first names a block, and does so once."""
    for _, block in groupby(sheet.lines, lambda line: sheet.names > 1 and line[0].text):
        yield r"\midrule"
        for number, line in enumerate(block):
            repeated = sheet.names - 1 if number else 0
            yield " & ".join([""] * repeated + [*map(_entry, line[repeated:])]) + r" \\"


def _entry(cell: Cell) -> str:
    text = escape(cell.text)
    if not math.isnan(cell.value):
        text = re.sub(r"(?<!e)-(?=\d)", "$-$", text)
        text = re.sub(r" (\$\\pm\$) ([\d.e+-]+)", r"{\\scriptsize\1\2}", text)
    text = (text, rf"\textbf{{{text}}}", rf"\underline{{{text}}}")[cell.rank]
    return rf"{text}\textsuperscript{{{escape(cell.marks)}}}" if cell.marks else text


def _character(character: str) -> str:
    """Escape a character. One that plain pdfLaTeX cannot print becomes its code point."""
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    if character in "αβγδζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ":
        name = unicodedata.name(character).split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{name.title() if character.isupper() else name}$"
    return f"{{[}}U+{ord(character):04X}{{]}}"
