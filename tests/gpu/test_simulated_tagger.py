import subprocess
import sys

from tests.launching import ROOT

SCRIPT = """
import torch
from tests.gpu import simulated

simulated.install()
with torch.cuda.device(torch.device("cuda")):
    assert torch.ones(1, device="cuda").is_cuda
"""


def test_a_pipeline_can_choose_the_simulated_device():
    """transformers runs the tagger inside `torch.cuda.device`."""
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, check=True)
