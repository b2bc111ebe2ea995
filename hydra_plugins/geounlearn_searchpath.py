"""Hydra imports this module in every program of the environment, so it imports almost nothing."""

from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class GeounlearnSearchPath(SearchPathPlugin):
    """Adds geounlearn's configs to open-unlearning, and to nothing else.

    In another program, our `trainer` and `eval` groups would change what `eval=true` means.
    """

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        folders = [Path(entry.path.removeprefix("file://")) for entry in search_path.get_path()]
        if any((folder / "unlearn.yaml").is_file() and (folder / "trainer").is_dir() for folder in folders):
            from geounlearn.plugins.discovery import attach

            attach(search_path)
