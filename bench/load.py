#!/usr/bin/env python3
"""How a busy server behaves. docs/load.md describes the method.

    load.py --gavel target/release/gavel                                   every scenario
    load.py --gavel target/release/gavel deadline hang-ups --times 3       two of them, at one load
    load.py --gavel target/release/gavel --seconds 120                     longer, and so steadier
    load.py --gavel target/release/gavel recovery --large-model FOLDER     kill to ready, on another model

Each scenario starts a server of its own, and prints a Markdown table.
"""

import argparse
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from itertools import repeat
from pathlib import Path

import fairness
import servers
from compare import seconds_to_recover
from load_rig import BUSY_CALLERS, KEY, Rig, Site
from outcomes import answered, longest, median_seconds, outcomes, require_answers, row, span, table
from traffic import LONG, LONGER, MIX, SMALL, VERY_LONG, Callers, for_seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_KEY = "new-key"
PROBES = 5
MAX_STATES = 64
# The share of capacity that arrives while an operator acts.
BACKGROUND_LOAD = 0.3
# How long traffic runs before each step of an operator's scenario, and after the last.
SETTLE_S = 1.5


class Bench(Rig):
    def show_capacity(self) -> None:
        capacity = self.capacity
        mix = ", ".join(f"{count} of {capacity.tokens[lines]}" for lines, count in Counter(MIX).items())
        table("Capacity, tokens/s", "Requests/s", f"Tokens of every {len(MIX)} requests")
        row(f"{capacity.tokens_a_second:.0f}", f"{capacity.requests_a_second(MIX):.1f}", mix)

    def overload(self, callers_hang_up: bool, limit: float) -> None:
        capacity = self.capacity
        title = f"{'Callers hang up' if callers_hang_up else 'The server gives up'} after {limit:.2g} s"
        table(
            title,
            "Share of capacity",
            "The long ones' share",
            "The longest ones' share",
            "Outcomes",
            "Long ones answered",
            "Median answer",
            "Median 503",
        )
        speeds = [self.measure_speed()]
        for times in self.args.times:
            with self.site(None if callers_hang_up else limit) as site:
                # Until one timeout has passed the queue is still young, and any server does well.
                opens = time.perf_counter() + limit
                closes = opens + self.args.seconds
                calls = site.callers.arrive(
                    site.callers.mixed(),
                    times * capacity.requests_a_second(MIX),
                    for_seconds(limit + self.args.seconds),
                    limit if callers_hang_up else servers.PATIENCE_S,
                )
            calls = [call for call in calls if opens <= call.ended < closes]
            # A shared machine's speed drifts, so it is measured just before and just after.
            speeds.append(self.measure_speed())
            possible = self.args.seconds * statistics.mean(speeds[-2:])
            row(
                f"{times:g} times capacity",
                f"{sum(call.tokens for call in calls) / possible:.0%}",
                f"{sum(call.tokens for call in calls if call.lines >= LONG) / possible:.0%}",
                f"{sum(call.tokens for call in calls if call.lines == LONGER) / possible:.0%}",
                outcomes(calls),
                answered([call for call in calls if call.lines >= LONG]),
                median_seconds([call for call in calls if call.is_answered]),
                median_seconds([call for call in calls if call.status == 503]),
            )

    def tight(self) -> None:
        """Both overloads, with only three times the time that the longest request takes alone."""
        limit = 3 * self.capacity.tokens[LONGER] / self.capacity.tokens_a_second
        for callers_hang_up in (False, True):
            self.overload(callers_hang_up, limit)

    def patient(self) -> None:
        table("Patient callers at once", "Outcomes", "The last ends after", "Tokens/s")
        with self.site() as site:
            # A server that knows its speed has what it needs to refuse some of them wrongly.
            require_answers(site.callers.keep_busy(site.callers.mixed(), BUSY_CALLERS, for_seconds(1)))
            sizes = site.callers.mixed()
            begun = [site.callers.begin(next(sizes)) for _ in range(self.args.patient)]
            calls = [call.result() for call in begun]
        speed = sum(call.tokens for call in calls) / span(calls)
        row(len(calls), outcomes(calls), f"{span(calls):.1f} s", f"{speed:.0f}")

    def behind(self) -> None:
        table("A small request behind", "Passes, each try", "Longest wait", "Small ones", "Long ones")
        for count in self.args.behind:
            with self.site(servers.PATIENCE_S) as site:
                # Hundreds would take minutes, so their callers leave once the probes are long over.
                long_ones = [site.callers.begin(LONG, 2 * self.args.seconds) for _ in range(count)]
                time.sleep(1)
                probes = []
                for _ in range(PROBES):
                    # The pause is random, so that tries arrive at different points of a pass.
                    time.sleep(site.callers.chance.uniform(0.1, 0.5))
                    probes.append(site.probe(site.callers))
                long_calls = [call.result() for call in long_ones]
            small_calls = [call for call, _ in probes]
            passes = ", ".join(str(passes) for _, passes in probes)
            row(
                f"{count} long ones",
                passes,
                longest(small_calls),
                outcomes(small_calls),
                outcomes(long_calls),
            )

    def starvation(self) -> None:
        table(
            "Long ones among endless small ones", "Answered before those stop", "Longest wait", "Small ones"
        )
        with self.site(servers.PATIENCE_S) as site:
            with site.callers.meanwhile(
                site.callers.keep_busy, repeat(SMALL), 2 * BUSY_CALLERS
            ) as small_calls:
                time.sleep(SETTLE_S)
                long_ones = [site.callers.begin(LONG) for _ in range(4)]
                ended, _ = wait(long_ones, timeout=2 * self.args.seconds)
            long_calls = [call.result() for call in long_ones]
        in_time = sum(call.result().is_answered for call in ended)
        row(len(long_calls), in_time, longest(long_calls), outcomes(small_calls))

    def long_batch(self) -> None:
        table("A batch of states that are all too long", "Refused", "After")
        question = {"type": "noul", "instructions": "Did any request fail?"}
        with self.site() as site:
            states = [site.callers.access_log(fairness.LINES_IN_97_KB) for _ in range(MAX_STATES)]
            started = time.perf_counter()
            response = site.server.http.post(
                "/v1/systemone/batch", json={"states": states, "questions": {"q": question}}
            )
            seconds = time.perf_counter() - started
        refused = sum("error" in result for result in response.raise_for_status().json()["results"])
        row(f"{len(states)} of 97 KB", refused, f"{seconds:.1f} s")

    def recovery(self) -> None:
        model = self.args.large_model or self.model
        table("Model", "First start", "Kill to ready, each try", "A small request then", "And the next")
        with servers.running(servers.gavel(self.args.gavel, model, *self.args.flags.split())) as server:
            times = ", ".join(f"{seconds_to_recover(server):.2f} s" for _ in range(3))
            callers = Callers(server.http.base_url.port or 80, KEY, self.args.seed)
            calls = [callers.begin(SMALL).result() for _ in range(2)]
        require_answers(calls)
        name = model.name if self.args.large_model else Path(self.args.model).name
        row(name, f"{server.start_seconds:.1f} s", times, *(f"{call.seconds:.2f} s" for call in calls))

    def operate(self, names: list[str]) -> None:
        rate = BACKGROUND_LOAD * self.capacity.requests_a_second([SMALL])
        table(
            "Beside a very long request", "Effect", "Others", "Longest wait", "One start", "The very long one"
        )
        for name in names:
            with self.site() as site:
                start = site.status()["backend"]["last_start_seconds"]
                with site.callers.meanwhile(site.callers.arrive, repeat(SMALL), rate) as others:
                    time.sleep(SETTLE_S)
                    very_long = site.callers.begin(VERY_LONG)
                    time.sleep(SETTLE_S)
                    effect = self.act(name, site)
                    call = very_long.result()
                    time.sleep(SETTLE_S)
            ending = f"{call.status} after {call.seconds:.1f} s, {call.tokens} tokens"
            row(name, effect, outcomes(others), longest(others), f"{start:.1f} s", ending)

    def act(self, name: str, site: Site) -> str:
        """Runs an operator's command, and says what it changed."""
        command = ["restart"]
        if name == "swap":
            other = site.folder / "other"
            other.mkdir()
            for file in self.model.iterdir():
                (other / file.name).symlink_to(file.resolve())
            command += ["--model", str(other)]
        elif name == "typo":
            command += ["--model", str(site.folder / "no-such-model")]
        elif name == "keys":
            (site.folder / "keys").write_text(f"{KEY}\n{NEW_KEY}\n")
            if self.gavel("reload", "--help") == 0:
                command = ["reload"]
        before = site.status()["backend"]
        started = time.perf_counter()
        code = self.gavel(*command, "--control-socket", str(site.folder / "control.sock"))
        effects = [f"`{command[0]}` exits {code} after {time.perf_counter() - started:.1f} s"]
        after = site.status()["backend"]
        effects.append("same backend" if after["pid"] == before["pid"] else "new backend")
        if after["model"] != before["model"]:
            effects.append("new model")
        if site.server.http.get("/status", headers={"authorization": f"Bearer {NEW_KEY}"}).is_success:
            effects.append("new key")
        return ", ".join(effects)

    def gavel(self, *args: str) -> int:
        return subprocess.run([self.args.gavel, *args], capture_output=True, check=False).returncode


SCENARIOS: dict[str, Callable[[Bench], None]] = {
    "capacity": Bench.show_capacity,
    "deadline": lambda bench: bench.overload(callers_hang_up=False, limit=bench.args.timeout),
    "hang-ups": lambda bench: bench.overload(callers_hang_up=True, limit=bench.args.timeout),
    "tight": Bench.tight,
    "quiet-key": fairness.quiet_key,
    "two-floods": fairness.two_floods,
    "long-batch": Bench.long_batch,
    "patient": Bench.patient,
    "behind": Bench.behind,
    "starvation": Bench.starvation,
    "recovery": Bench.recovery,
}
OPERATIONS = ["restart", "swap", "typo", "keys"]


def main() -> None:
    names = [*SCENARIOS, *OPERATIONS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(names)} (default: all)")
    add("--gavel", type=Path, required=True, help="the program, with gavel-backend beside it")
    add("--model", default=MODEL, help="a folder or a hub name (default: %(default)s)")
    add("--large-model", type=Path, help="a folder for `recovery` (default: --model)")
    add("--flags", default="", help="more flags for `gavel serve`, as in --flags='--precision int8'")
    add("--seconds", type=float, default=30, help="how long each overload is measured (default: %(default)s)")
    add(
        "--timeout", type=float, default=5, help="the deadline or patience, in seconds (default: %(default)s)"
    )
    add("--times", type=float, nargs="+", default=[3, 10], help="multiples of capacity (default: 3 10)")
    add("--behind", type=int, nargs="+", default=[24, 200], help="counts of long requests (default: 24 200)")
    add("--patient", type=int, default=256, help="the count of patient callers (default: %(default)s)")
    add("--capacity", type=float, help="tokens a second, from an earlier run (default: measure it)")
    add("--seed", type=int, default=1)
    args = parser.parse_args()
    chosen = args.scenarios or names
    if unknown := [name for name in chosen if name not in names]:
        parser.error(f"no scenario {unknown[0]}; there are {', '.join(names)}")
    if not args.gavel.is_file():
        parser.error(f"--gavel {args.gavel} is not a file")
    args.gavel = args.gavel.resolve()

    bench = Bench(args)
    for name, scenario in SCENARIOS.items():
        if name in chosen:
            scenario(bench)
    if operations := [name for name in OPERATIONS if name in chosen]:
        bench.operate(operations)


if __name__ == "__main__":
    main()
