"""The Hydra program that a worker runs: one of a study's pending trials, or all that no other worker has."""

from pathlib import Path

import hydra
from omegaconf import DictConfig


@hydra.main(version_base=None)
def main(config: DictConfig) -> None:
    from geounlearn.studies.run.execution import read_order
    from geounlearn.studies.run.workers import attempt, make_runner

    space, execution, trials = read_order(Path(config.out, "pending.json"))
    runner = make_runner(space, execution)
    for trial in [trials[config.trial]] if "trial" in config else trials:
        attempt(runner, trial)


if __name__ == "__main__":
    main()
