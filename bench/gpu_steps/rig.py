"""The binary, the device and the stand-in that a step works with."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import servers
from servers import Server
from workload import Request, access_log, cases

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
CLIENTS = 32
TINY_FLAGS = {"--max-tokens": "192", "--max-rows": "16", "--stall-timeout": "300s"}

# Whether a check passed, or None for a figure that is not judged, and what was measured.
Finding = tuple[bool | None, str]
Findings = Iterator[Finding]


@dataclass
class Rig:
    gavel: Path
    device: str
    work: Path
    log: Path
    is_tiny: bool = False

    def __post_init__(self) -> None:
        # This makes CUDA number the GPUs as nvidia-smi does.
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"

    @property
    def is_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def is_rehearsal(self) -> bool:
        return self.is_tiny or not self.is_gpu

    def cases(self) -> list[Request]:
        return [access_log(0, 1)] * 2 if self.is_tiny else cases()

    def access_log(self, lines: int, questions: int) -> Request:
        return access_log(3, 1) if self.is_tiny else access_log(lines, questions)

    @cached_property
    def standin(self) -> Path:
        if self.is_tiny:
            return FIXTURES / "decider"
        size = "2b" if self.is_gpu else "small"
        folder = self.work / f"standin-{size}"
        # This file is written last.
        if not (folder / "decider_config.json").exists():
            subprocess.run(
                [sys.executable, ROOT / "reference/standin.py", folder, "--size", size], check=True
            )
        return folder

    def command(self, *flags: str, model: Path | None = None, device: str | None = None) -> list[str]:
        command = servers.gavel(self.gavel, model or self.standin, "--device", device or self.device, *flags)
        for flag, value in TINY_FLAGS.items() if self.is_tiny else ():
            if flag in command:
                command[command.index(flag) + 1] = value
            else:
                command += [flag, value]
        return command

    def serve(
        self, *flags: str, model: Path | None = None, device: str | None = None
    ) -> AbstractContextManager[Server]:
        return servers.running(self.command(*flags, model=model, device=device), log_file=self.log)

    def describe(self) -> str:
        return query_gpu("name,driver_version") if self.is_gpu else "a rehearsal on the CPU"

    def used_mib(self) -> int:
        """That of the whole GPU, since in a container nvidia-smi cannot tell processes apart."""
        if self.is_gpu:
            return int(query_gpu("memory.used"))
        pages = 0
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "exe").samefile(self.gavel.with_name("gavel-backend")):
                    pages += int((process / "statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") >> 20


def query_gpu(field: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()


def eventually(holds: Callable[[], bool], seconds: float = 30) -> bool:
    deadline = time.monotonic() + seconds
    while not (held := holds()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return held
