"""Each method's best run, as a table for the terminal and for LaTeX."""

import pandas as pd

from geounlearn.studies.frontier import Comparison

# Column -> heading
SCORES = {"forget": "forget", "paraphrased_extraction": "paraphrased", "retain": "retain", "retain_sd": "sd"}
COSTS = {"epoch": "epochs", "seconds": "seconds", "memory_gb": "GB"}
LEAKS = {
    "anonact_leakage": "leakage",
    "anonact_leakage_upper_bound": "at most",
    "relearned_extraction": "relearned",
    "int4_forget_extraction": "4-bit",
    "int8_forget_extraction": "8-bit",
    "general_perplexity": "perplexity",
}


def cells(comparison: Comparison, columns: dict[str, str]) -> pd.DataFrame:
    """The columns that anything was measured in, as text."""

    def text(column: str, value: float) -> str:
        if pd.isna(value):
            return ""
        if column in COSTS or abs(value) >= 100:
            return f"{value:.1f}"
        return f"{value:.1e}" if 0 < abs(value) < 5e-4 else f"{value:.3f}"

    table = comparison.best.reindex(columns=list(columns)).dropna(axis=1, how="all")
    return pd.DataFrame(
        {columns[c]: [text(c, value) for value in table[c]] for c in table}, index=list(table.index)
    )


def summary(comparison: Comparison) -> pd.DataFrame:
    table = cells(comparison, SCORES | LEAKS | {"epoch": "epochs", "seconds": "seconds"})
    if "anonact_verdict" in comparison.table:
        audited = comparison.table.dropna(subset="anonact_verdict").groupby("method")["anonact_verdict"]
        table["audit"] = (
            audited.agg(lambda each: ", ".join(dict.fromkeys(each))).reindex(table.index).fillna("")
        )
    if comparison.goal:
        counts = comparison.best[["reached", "runs"]].itertuples(index=False)
        table["reached"] = [
            "" if pd.isna(runs) else f"{share * runs:.0f} of {runs:.0f}" for share, runs in counts
        ]
    return table


def legend(comparison: Comparison) -> str:
    text = "forget: {forget}; retain: {retain}".format(**comparison.axes)
    goal = comparison.goal
    return f"{text}; at the first checkpoint with {goal.forget} at {goal.level:g} or better" if goal else text


def text_table(comparison: Comparison) -> str:
    return f"{comparison.title}\n{summary(comparison).to_string()}\n{legend(comparison)}"


def latex_table(comparison: Comparison) -> str:
    """Needs the booktabs package."""
    table = summary(comparison)
    # The braces keep a name that starts with `[` or `*` from being read as an argument of the line break.
    style = table.style.format_index("{{{}}}", escape="latex", axis=0)
    comment = " ".join(f"{comparison.title}. {legend(comparison)}".split())
    return f"% {comment}\n{style.to_latex(hrules=True, column_format='l' + 'r' * table.shape[1])}"
