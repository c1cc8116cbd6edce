#!/usr/bin/env python3
"""Runs one step of the checks of a CUDA build on a GPU. `scripts/gpu-bundle` packs it for a bare machine.

answers      every family's fixture and the 2B shape against the CPU: alone, batched and from a cached prefix
speed        one client and many, at the 2B shape
profile      where the backend's time goes, by op
peer         the same requests against decider.serve, which must have flash-linear-attention
memory       the cap holds, and the front has no context
recovery     a kill, and running out of memory
sanitizers   memcheck, racecheck and synccheck

It needs nvidia-smi, compute-sanitizer and GPU 0 to itself, and no network. `--device cpu` rehearses a step
with a small model, and `--tiny` with a fixture and a few short requests, as suits the test double of the
driver. Neither judges speed. It exits with 1 if a check fails, and with 3 if no server starts.
"""

import argparse
import sys
import traceback
from pathlib import Path

from gpu_steps import answers, memory, sanitizers, speed
from gpu_steps.rig import FIXTURES, Finding, Rig

STEPS = {
    "answers": answers.answers,
    "speed": speed.speed,
    "profile": speed.profile,
    "peer": speed.peer,
    "memory": memory.cap,
    "recovery": memory.recovery,
    "sanitizers": sanitizers.sanitizers,
}
NO_SERVER = 3
VERDICTS = {True: "pass", False: "FAIL", None: "note"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("--gavel", type=Path, required=True, help="with gavel-backend beside it")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="rehearse with as little work as can be")
    parser.add_argument("--work", type=Path, required=True, help="where the stand-in is written and kept")
    parser.add_argument("--log", type=Path, required=True, help="the file that servers' output is added to")
    args = parser.parse_args()
    rig = Rig(args.gavel.absolute(), args.device, args.work.absolute(), args.log.absolute(), args.tiny)
    failures = 0

    def report(finding: Finding) -> None:
        nonlocal failures
        passed, text = finding
        failures += passed is False
        print(f"{VERDICTS[passed]}  {args.step}: {text}", flush=True)

    # This fails within seconds where nothing can work, and otherwise has the driver compile its kernels.
    try:
        with rig.serve(model=FIXTURES / "decider") as server:
            report((None, f"{rig.describe()}; the first start took {server.start_seconds:.1f} s"))
    except SystemExit as failure:
        errors = [line for line in str(failure).splitlines() if line.startswith("error:")]
        report((False, f"no server starts on {args.device}: {errors[-1] if errors else failure}"))
        return NO_SERVER
    try:
        for finding in STEPS[args.step](rig):
            report(finding)
    except (Exception, SystemExit):
        report((False, traceback.format_exc()))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
