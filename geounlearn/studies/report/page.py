"""`report.html`: one file that needs no network."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from geounlearn.studies.report import summaries
from geounlearn.studies.report.figure import MARKERS, looks
from geounlearn.studies.report.frontier import Comparison
from geounlearn.studies.report.names import ARROWS, LOG_SCALE, axis_title
from geounlearn.studies.report.noise import differences, estimate, hypervolumes


def _chart(comparison: Comparison) -> dict[str, Any]:
    """What the page's script draws."""
    names, results = comparison.stored, comparison.results

    def records(rows: Any) -> list[dict[str, Any]]:
        points = rows[["method", "objective", "seed", "epoch", "command"]].to_json(orient="records")
        # pandas' own JSON would round a forget quality of 1e-22 to 0.
        scores = [row.dropna().to_dict() for _, row in rows[names].iterrows()]
        return [point | {"scores": own} for point, own in zip(json.loads(points), scores, strict=True)]

    def method(name: str, colour: str, marker: str) -> dict[str, Any]:
        own = {metric: results.loc[results["method"] == name, metric].dropna() for metric in names}
        means = {metric: estimate(metric, values) for metric, values in own.items() if len(values)}
        look = {"label": comparison.label(name), "colour": colour, "symbol": MARKERS[marker]}
        return {"name": name, "baseline": comparison.baseline_of(name), "means": means, **look}

    return {
        "axes": dict(comparison.axes),
        "metrics": {
            name: {
                "direction": comparison.direction(name),
                "title": f"{axis_title(name)} {ARROWS[comparison.direction(name)]}",
                "log": name in LOG_SCALE,
            }
            for name in names
        },
        "points": records(comparison.runs),
        "anchors": [one | {"label": comparison.label(one["method"])} for one in records(comparison.anchors)],
        "methods": [method(name, *look) for name, look in looks(comparison).items()],
    }


def _section(comparison: Comparison, columns: Sequence[str]) -> dict[str, Any]:
    shown = {*summaries.scores(comparison), *summaries.leaks(comparison), *summaries.costs(comparison)}
    return {
        "title": comparison.title,
        "label": comparison.label,
        "legend": summaries.legend(comparison),
        "chart": _chart(comparison),
        "best": summaries.summary(comparison, columns),
        "timed": comparison.has("seconds"),
        "leaks": summaries.attacks(comparison),
        "others": summaries.cells(comparison, [name for name in comparison.stored if name not in shown]),
        "footnote": summaries.footnote(comparison),
        "hypervolumes": hypervolumes(comparison),
        "differences": differences(comparison),
        "commands": comparison.outcomes.dropna(subset="command")[["method", "command"]].to_numpy().tolist(),
    }


def page(
    comparisons: Sequence[Comparison],
    failed: Mapping[str, str],
    columns: Sequence[str] = (),
    tuning: Sequence[Mapping[str, Any]] = (),
) -> str:
    source = files("geounlearn.studies.report").joinpath("page.html.j2").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    sections = [_section(one, columns) for one in comparisons]
    return template.render(sections=sections, failed=failed, tuning=tuning, plotly=get_plotlyjs())
