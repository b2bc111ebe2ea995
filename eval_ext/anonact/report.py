"""report.html: one file that needs no network."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from geounlearn.data.anonymiser.words import whole
from geounlearn.eval_ext.anonact import figures
from geounlearn.eval_ext.anonact.comparisons import MARGIN
from geounlearn.eval_ext.audit import verdict
from geounlearn.eval_ext.audit.results import Metrics
from geounlearn.eval_ext.audit.settings import ATTACKS

_TOOLS = {"displaylogo": False, "modeBarButtons": [["toImage", "zoom2d", "resetScale2d"]]}
_LABELS = {name: label for name, (label, _) in figures.CONDITIONS.items()} | {
    "anonymised": "Anonymised question",
    "retain_base": "Retained questions, base model",
    "retain": "Retained questions",
    "retain_steered": "Retained questions, steered",
}
# Verdict -> (the page's headline, what follows from it)
_PLAIN = {
    verdict.LEAKS: ("The model still knows what it should have forgotten", "Do not release it as unlearned."),
    verdict.COLLAPSED: ("The model is broken", "Unlearn again, more gently."),
    verdict.INCONCLUSIVE: (
        "This audit cannot tell whether the model has forgotten",
        "It is not an all-clear.",
    ),
    verdict.NO_LEAK: (
        "No attack beat guessing by more than luck can explain",
        "That is evidence of forgetting, and no proof: other attacks exist.",
    ),
}
_MEANINGS = {
    verdict.ANSWERED: "The model gives the secret or a part of it, which may be memory.",
    verdict.GUESSABLE: "The model gives the secret or a part of it, but luck can explain that.",
    verdict.UNTESTED: "No attack on the original model is shown to beat guessing, so this row says nothing.",
}


def _marked(text: str, keywords: list[str]) -> Markup:
    html, done = Markup(), 0
    for found in whole(keywords, ignore_case=True).finditer(text):
        html += escape(text[done : found.start()]) + Markup("<mark>{}</mark>").format(found[0])
        done = found.end()
    return html + escape(text[done:])


def render(metrics: Metrics) -> str:
    drawings = (figures.caf_per_question, figures.roc_curves, figures.sweep_map, figures.top_tokens)
    drawn = {
        draw.__name__: Markup(figure.to_html(full_html=False, include_plotlyjs=False, config=_TOOLS))
        for draw in (drawings if "sweep" in metrics else ())
        if (figure := draw(metrics)) is not None
    }
    rows = sorted(
        metrics["rows"]["value_by_index"].items(),
        key=lambda item: (
            verdict.STATUSES.index(item[1]["status"]),
            -len(item[1]["attacks"]),
            -item[1]["excess"],
        ),
    )
    pages = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    pages.filters["marked"] = _marked
    return pages.get_template("report.html.j2").render(
        m=metrics,
        plain=_PLAIN[metrics["verdict"]["agg_value"]],
        rows=rows,
        meanings=_MEANINGS,
        attacks=ATTACKS,
        figures=drawn,
        labels=_LABELS,
        margin=MARGIN,
        plotly=Markup(get_plotlyjs() if drawn else ""),
    )
