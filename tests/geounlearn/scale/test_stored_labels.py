"""A run that was interrupted while a lone space had no label."""

from unittest.mock import patch

import pytest

from geounlearn.prompts import Template
from tests.geounlearn.scale.commands import FINETUNE, UNLEARN, exit_code, watched, write_inputs
from tests.geounlearn.scale.comparing import distance, saved


@pytest.mark.parametrize("command", [FINETUNE, UNLEARN], ids=["finetune", "unlearn"])
def test_it_resumes_on_its_own_labels(command, tmp_path, monkeypatch):
    monkeypatch.chdir(write_inputs(tmp_path))
    forget = tmp_path / "forget.jsonl"
    forget.write_text(forget.read_text().replace('"The ', '"1950 ', 3))
    with patch.object(Template, "_lone_space", lambda *_: range(0)):
        assert exit_code(f"{command} out=whole") == 0
        with watched(signal_in=4):
            assert exit_code(f"{command} out=resumed") == 130
    assert exit_code(f"{command} out=resumed") == exit_code(f"{command} out=new") == 0
    whole, resumed, new = (saved(tmp_path / name) for name in ("whole", "resumed", "new"))
    assert distance(whole, resumed) == 0 < distance(whole, new)
