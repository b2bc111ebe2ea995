"""What a finished study writes and prints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from geounlearn.outputs import write_text
from geounlearn.studies.figure import draw
from geounlearn.studies.frontier import best_runs, checkpoints
from geounlearn.studies.workspace import MODELS, Workspace, read_stored

_SHOWN = {
    "epoch": "epochs",
    "seconds": "seconds",
    "forget": "forget",
    "paraphrased_extraction": "paraphrased",
    "retain": "retain",
    "retain_sd": "±",
}


@dataclass(frozen=True)
class Study:
    """What `study` returns."""

    out: Path
    frontier: pd.DataFrame
    """The rows of `frontier.csv`."""
    best: pd.DataFrame
    """Per method, the mean over seeds at the first checkpoint that reached `stop_at`."""
    failed: Mapping[str, str]
    """The folder of each run that failed, and why."""

    def __str__(self) -> str:
        anchors = (
            self.frontier[self.frontier["method"].isin(MODELS)].set_index("method").drop(columns="epoch")
        )
        table = pd.concat([self.best, anchors]).reindex(columns=list(_SHOWN)).dropna(axis=1, how="all")
        table = table.rename(columns=_SHOWN).rename_axis(None)
        table["reached"] = [
            f"{row.reached * row.runs:.0f} of {row.runs}" for row in self.best.itertuples()
        ] + ["", ""]
        formats = dict.fromkeys(("epochs", "seconds"), "{:.1f}".format)
        lines = [table.to_string(na_rep="", formatters=formats, float_format="{:.3g}".format)]
        return "\n".join(lines + [f"Failed: {folder}: {reason}" for folder, reason in self.failed.items()])


def conclude(space: Workspace, runs: Sequence[Mapping[str, Any]], failed: Mapping[str, str]) -> Study:
    preset = space.preset
    axes = {"forget": preset.forget_axis, "retain": preset.retain_axis}
    anchors = {name: read_stored(space.scores(name))["scores"] for name in MODELS}
    table = checkpoints(runs, anchors, axes, preset.stop_at)
    write_text(space.out / "frontier.csv", table.to_csv(index=False))
    draw(table, axes, preset.stop_at, space.out)
    return Study(space.out, table, best_runs(table, preset.stop_at), failed)
