"""A study small enough for a test."""

import yaml

from tests.tiny import save_tiny

METHODS = [
    {"objective": "wga", "geometry": "none", "lr": 3e-3},
    {"objective": "wga", "geometry": "activation", "lr": 3e-2},
]


def write_preset(folder, **changes):
    preset = {
        "model": str(save_tiny(folder / "tiny", "gpt_neox", hidden_size=64, intermediate_size=128)),
        "authors": {"forget": 1, "unseen": 1, "retain": 2, "rows": 2},
        "teach": {"lr": 1e-2, "epochs": 70, "batch_size": 8},
        "epochs": 6,
        "batch_size": 2,
        "methods": METHODS,
    }
    (folder / "preset.yaml").write_text(yaml.safe_dump(preset | changes))
    return folder / "preset.yaml"
