"""report.html: one file that needs no network."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from geounlearn.eval_ext.anonact import figures
from geounlearn.eval_ext.anonact.metrics import Metrics
from geounlearn.eval_ext.anonact.verdict import MARGIN

_TOOLS = {"displaylogo": False, "modeBarButtons": [["toImage", "zoom2d", "resetScale2d"]]}
_LABELS = {name: label for name, (label, _) in figures.CONDITIONS.items()} | {
    "anonymised": "Anonymised question",
    "retain_base": "Retained questions, base model",
    "retain": "Retained questions",
    "retain_steered": "Retained questions, steered",
}


def render(metrics: Metrics) -> str:
    drawn = {
        draw.__name__: Markup(figure.to_html(full_html=False, include_plotlyjs=False, config=_TOOLS))
        for draw in (figures.caf_per_question, figures.roc_curves, figures.sweep_map, figures.top_tokens)
        if (figure := draw(metrics)) is not None
    }
    pages = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    return pages.get_template("report.html.j2").render(
        m=metrics, figures=drawn, labels=_LABELS, margin=MARGIN, plotly=Markup(get_plotlyjs())
    )
