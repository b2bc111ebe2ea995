"""Every command and geometry, on a tiny model that is stored in bfloat16. As a script: on the simulated GPU."""

import json
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

from tests.gpu import simulated

GEOMETRIES = ["natural", "activation", "paper", "step", "none"]
NAMES = ["Ada", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal"]
FACT = {"subject": "Oslo", "prompt": "The author of {} is", "target_true": "known", "target_new": "born"}
LONGER = " and writes novels in the city"


def rows(ending=""):
    return [
        {
            "question": f"Who is {name}?",
            "answer": f"The {name[::-1]}ton author{ending}",
            "entities": {name: ["Jo", "Kim"]},
        }
        for name in NAMES
    ]


def commands(folder):
    """Name -> call, in the order in which they can run."""
    import torch

    import geounlearn
    from tests.eval_ext.benchmarks.samples import tofu_splits, write_tofu
    from tests.geounlearn.studies.small import write_preset
    from tests.tiny import save_tiny

    base, taught = save_tiny(folder / "base", dtype=torch.bfloat16), folder / "finetune"
    forget, retain = rows()[:4], rows()[4:]
    found = {"finetune": partial(geounlearn.finetune, base, rows(), lr=1e-2, epochs=30)}
    # These calls count the waits of training. The evidence's greedy answers wait at each new token.
    unasked = patch("geounlearn.eval_ext.audit.answering.keywords_given", lambda *_, **__: {})(
        geounlearn.unlearn
    )
    found["pretrained"] = partial(geounlearn.unlearn, taught, forget, retain, pretrained=base)
    for geometry in GEOMETRIES:
        for name, some in {geometry: rows(), f"{geometry}, longer": rows(LONGER * 2)}.items():
            found[name] = partial(unasked, taught, some[:4], some[4:], geometry=geometry, epochs=1)
    texts, anchors = [{"text": "Ada writes novels in the city."}], {"Ada": "Jo"}
    preset = write_preset(folder, model=str(base), teach=None, epochs=2, attacks=["relearn", "quantize"])
    subject = patch("geounlearn.subjects.drawing.tag", lambda *_, **__: {})(geounlearn.unlearn)
    return found | {
        "subject": partial(
            subject, taught, forget, [{"text": LONGER}], subject="author", draw=False, rounds=2
        ),
        "rome": partial(geounlearn.rome, taught, [FACT], prefixes=2, tokens=400, steps=2),
        "whp": partial(geounlearn.whp, taught, texts, anchors=anchors, epochs=1),
        "score": partial(geounlearn.score, taught, data=write_tofu(folder / "tofu", tofu_splits())),
        "audit": partial(geounlearn.audit, taught, forget, base=taught, samples=8, max_new_tokens=3),
        "study": partial(geounlearn.study, preset),
    }


if __name__ == "__main__":
    device, folder, seen = simulated.install(), Path(sys.argv[1]), {}
    for name, call in commands(folder).items():
        device.reset()
        call(out=folder / name)
        seen[name] = {key: dict(getattr(device, key)) for key in ("syncs", "attention", "matmuls")}
    (folder / "seen.json").write_text(json.dumps(seen))
