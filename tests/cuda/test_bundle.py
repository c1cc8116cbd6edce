"""The GPU bundle's own steps run to their end on the double. `peer` cannot: it needs PyTorch on a GPU."""

import os
import shutil
import subprocess
import sys

import pytest
from support import PATIENCE_S, ROOT, environment

PASSES = {"answers": 4, "speed": 0, "profile": 2, "memory": 3, "recovery": 5, "sanitizers": 3}


@pytest.fixture
def bundle(tmp_path):
    """It is laid out as by `scripts/gpu-bundle`, but its packages are this Python's own."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    for folder in f"wheels/{version}", f"work/site-{version}":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / f"work/site-{version}/unpacked").touch()
    (tmp_path / "device").write_text("cuda\n")
    for folder in "bench", "tests":
        (tmp_path / folder).symlink_to(ROOT / folder)
    shutil.copy(ROOT / "bench/gpu_steps/run", tmp_path)
    return tmp_path


@pytest.mark.parametrize("step", PASSES)
def test_a_step_passes(card, bundle, step):
    # A tiny model would never outgrow the pool's first step, and then filling the card would do nothing.
    card.pool_step_bytes = 4096
    variables = environment(card) | {
        "PYTHON": sys.executable,
        "PATH": f"{ROOT}/tests/cuda/double/programs:{os.environ['PATH']}",
        "OUT": str(bundle / "logs"),
    }
    command = [bundle / "run", "--tiny", "--gavel", os.environ["GAVEL_BIN"], step]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=PATIENCE_S)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert ended.stdout.count(f"pass  {step}: ") == PASSES[step], ended.stdout
    assert "Test double" in ended.stdout and card.violations() == ""
