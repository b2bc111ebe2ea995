"""A comparison's tables for LaTeX. They need the booktabs package and no other."""

import re
from collections.abc import Sequence

import pandas as pd

from geounlearn.studies.metrics import ANCHORS
from geounlearn.studies.report import summaries
from geounlearn.studies.report.frontier import Comparison
from geounlearn.studies.report.summaries import Cell

_WORDS = {"\\": "backslash", "^": "asciicircum", "~": "asciitilde", "<": "less", ">": "greater", "|": "bar"}
_SYMBOLS = {
    **{"α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "epsilon", "ζ": "zeta", "η": "eta"},
    **{"θ": "theta", "ι": "iota", "κ": "kappa", "λ": "lambda", "μ": "mu", "ν": "nu", "ξ": "xi", "π": "pi"},
    **{"ρ": "rho", "σ": "sigma", "τ": "tau", "υ": "upsilon", "φ": "phi", "χ": "chi", "ψ": "psi"},
    **{"ω": "omega", "↓": "downarrow", "↑": "uparrow", "→": "to", "≤": "leq", "≥": "geq", "∞": "infty"},
}
"""pdfLaTeX stops at these, unless they are given as commands."""
_SYMBOLS |= {letter: _SYMBOLS[letter.lower()].capitalize() for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"}
_ESCAPES = str.maketrans(
    {sign: rf"\text{word} " for sign, word in _WORDS.items()}
    | {sign: rf"\{sign}" for sign in "&%$#_{}"}
    | {sign: rf"$\{name}$" for sign, name in _SYMBOLS.items()}
    | {"\n": " "}
)
_MOST_SCORES = 4
"""With two columns of cost, so many fit a line of 5.5 inches."""


def _escaped(text: str) -> str:
    return text.translate(_ESCAPES)


def _heading(text: str) -> str:
    """On two lines."""
    first, _, rest = text.partition(" ")
    lines = [first, rest] if re.search(r"[A-Za-z]", rest) else [text]
    return r"\shortstack{" + r"\\".join(rf"{{{_escaped(line)}}}\strut" for line in lines) + "}"


def _cell(cell: Cell) -> str:
    if not re.fullmatch(r"-?[\d.]+(e-\d+)?", cell.value):
        return _escaped(cell.value) or "--"
    number = re.sub(r"e-0*(\d+)", r"{\\times}10^{-\1}", cell.value)
    number = rf"\mathbf{{{number}}}" if cell.is_best else number
    return f"${number}$" + rf"{{\tiny$\,\pm{cell.margin}$}}" * bool(cell.margin)


def _tabular(comparison: Comparison, table: pd.DataFrame, titled: bool) -> str:
    best, width = comparison.best, len(table.columns) + 1
    missed = set(best.index[best["reached"] < 1])

    def row(method: str) -> str:
        # The braces keep a name that starts with `[` or `*` from being read as an argument of the line break.
        name = f"{{{_escaped(comparison.label(method))}}}" + r"$^\dagger$" * (method in missed)
        return " & ".join([name, *map(_cell, table.loc[method])]) + r" \\"

    def across(text: str) -> str:
        return rf"\multicolumn{{{width}}}{{@{{}}l}}{{{text}}} \\"

    groups = [[row(m) for m in table.index if (m in ANCHORS) == is_anchor] for is_anchor in (True, False)]
    lines = [
        "% " + " ".join(f"{comparison.title}. {summaries.legend(comparison)} The best is bold.".split()),
        r"{\footnotesize\setlength{\tabcolsep}{3.5pt}",
        rf"\begin{{tabular}}{{@{{}}l{'c' * (width - 1)}@{{}}}}",
        *[across(_escaped(comparison.title))] * titled,
        r"\toprule",
        " & ".join([r"Method\strut", *map(_heading, table.columns)]) + r" \\",
        *(line for group in groups if group for line in (r"\midrule", *group)),
        r"\bottomrule",
        *[across(r"\scriptsize $^\dagger$A run did not reach the forgetting goal.")] * bool(missed),
        r"\end{tabular}}",
    ]
    return "\n".join(lines) + "\n"


def latex_table(comparison: Comparison, columns: Sequence[str] = (), titled: bool = False) -> str:
    costs = [name for name in summaries.costs(comparison) if name != "epoch"]
    usual = [*summaries.scores(comparison)[: _MOST_SCORES + (not costs)], *costs]
    table = summaries.summary(comparison, columns or usual).drop(columns="Reached", errors="ignore")
    return _tabular(comparison, table, titled)


def latex_attacks(comparison: Comparison, titled: bool = False) -> str:
    """Empty if no attack ran."""
    table = summaries.attacks(comparison)
    return _tabular(comparison, table, titled) if len(table.columns) else ""
