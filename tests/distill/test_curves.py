"""Tiny runs against recorded loss curves. A change that should not affect the arithmetic must reproduce them.

After a change that is meant to alter them: RECORD_CURVES=1 pytest tests/distill/test_curves.py
"""

import json
import os
from pathlib import Path

import pytest

import loopclip

CURVES_PATH = Path(__file__).with_name("curves.json")
RUN_SETTINGS = {
    "default": {},
    "default, both towers": {"text": "1b2i", "arm": "clipkd"},
    "default, narrow": {"width": 24, "image_size": 24},
    "default, retrofitted": {"student": "1+1b2i+1", "arm": "am"},
    "paper": {"recipe": "paper", "text": "1b2i"},
    "mini": {"recipe": "mini", "loss": "infonce=1,siglip=1,affinity=1,geo=0.1"},
}


@pytest.mark.parametrize("name", RUN_SETTINGS)
def test_loss_curve_matches_recording(train, tmp_path, name):
    run = train(steps=8, **RUN_SETTINGS[name])
    rows = loopclip.ledger_sql("SELECT loss FROM ledger WHERE kind = 'train' ORDER BY step", home=tmp_path)
    actual = [*(row["loss"] for row in rows), run.scores[-1]["agree_cos"]]
    recorded = json.loads(CURVES_PATH.read_text())
    if os.environ.get("RECORD_CURVES"):
        recorded[name] = actual
        CURVES_PATH.write_text(json.dumps(recorded, indent=1) + "\n")
    assert actual == pytest.approx(recorded[name], rel=2e-3, abs=1e-4)  # processors round differently
