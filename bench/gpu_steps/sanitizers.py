"""The backend under compute-sanitizer."""

import shlex
import tempfile
from pathlib import Path

from compare import ONE_QUESTION

from .rig import FIXTURES, Finding, Findings, Rig, eventually

# The kernels that use shared memory or barriers.
COOPERATING_KERNELS = "regex=^(attention_[0-9]+|delta_rule|convolve|heads)$"


def sanitizers(rig: Rig) -> Findings:
    """A start runs every kernel at real head sizes, so the slower tools can do with a tiny model."""
    yield under(rig, ["memcheck"], rig.standin, 4608)
    for tool in "racecheck", "synccheck":
        yield under(rig, [tool, "--kernel-name", COOPERATING_KERNELS], FIXTURES / "decider", 512)


def under(rig: Rig, tool: list[str], model: Path, max_tokens: int) -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        log, wrapper = Path(folder, "log"), Path(folder, "backend")
        sanitizer = [
            "compute-sanitizer",
            "--log-file",
            str(log),
            "--report-api-errors",
            "no",
            "--tool",
            *tool,
        ]
        # In its own session it outlives the front's kill, sees the link close and writes a summary.
        command = [
            "setsid",
            "--wait",
            *(sanitizer if rig.is_gpu else []),
            str(rig.gavel.with_name("gavel-backend")),
        ]
        wrapper.write_text(f"#!/bin/sh\nexec {shlex.join(command)}\n")
        wrapper.chmod(0o755)
        flags = ["--backend", str(wrapper), "--max-tokens", str(max_tokens), "--max-rows", "64"]
        with rig.serve(*flags, "--stall-timeout", "120s", model=model) as server:
            server.ask(rig.cases()[0] if model == rig.standin else ONE_QUESTION)
        if not rig.is_gpu:
            return None, f"{tool[0]}: the wrapped backend answered; the tool itself needs a GPU"
        eventually(lambda: "SUMMARY" in log.read_text())
        report = log.read_text()
    is_clean = "SUMMARY: 0 errors" in report or "(0 errors, 0 warnings)" in report
    return is_clean, f"{tool[0]}: " + (report.splitlines()[-1].strip("= ") if is_clean else report[:3000])
