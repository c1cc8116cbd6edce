"""The largest released models fit the cards that they were made for."""

import json
import subprocess

import pytest
from conftest import GAVEL

import hollow


@pytest.mark.parametrize(
    ("model", "precision", "cap", "weights_gib"),
    [("knowline-31b", "full", "78GiB", 57), ("reax", "fp8", "88GiB", 56)],
)
def test_the_plan_at_the_default_limits_is_within_the_card(tmp_path, model, precision, cap, weights_gib):
    hollow.MODELS[model](tmp_path / model)
    flags = ["--json", "--device=cuda", f"--precision={precision}", f"--memory-cap={cap}"]
    plan = json.loads(subprocess.check_output([GAVEL, "check", "--model", tmp_path / model, *flags]))
    assert plan["needs_bytes"] <= plan["memory"]["cap"]
    assert plan["memory"]["weights"] / 2**30 == pytest.approx(weights_gib, abs=1)
