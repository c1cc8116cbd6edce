"""The scenarios of `load.py` in which two keys share a server."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from itertools import repeat

import servers
from load_rig import Rig, Site
from outcomes import answered, outcomes, row, table
from traffic import LONG, MIX, SMALL, Call, Callers

FLOOD_CALLERS = 300
COUNTING_CALLERS = 100
LINES_IN_97_KB = 3100
QUIET_INTERVAL_S = 0.5
# How long a flood runs before anything is measured.
BUILD_UP_S = 3
PASS_TOKENS = 256
# About 5,900 tokens, in over four times as many characters.
PROSE = (
    "The parcel that we ordered last week has still not arrived, and nobody has answered our letters. " * 310
)

Flood = Callable[[Rig, Callers], AbstractContextManager[list[Call]]]


def patient_callers(_: Rig, callers: Callers) -> AbstractContextManager[list[Call]]:
    return callers.meanwhile(callers.keep_busy, callers.mixed(), FLOOD_CALLERS)


def arrivals(rig: Rig, callers: Callers) -> AbstractContextManager[list[Call]]:
    return callers.meanwhile(callers.arrive, callers.mixed(), 5 * rig.capacity.requests_a_second(MIX))


def counts(_: Rig, callers: Callers) -> AbstractContextManager[list[Call]]:
    callers.route = "/v1/systemone/count"
    # Writing each anew would take more of the machine than counting it does.
    callers.write_state = cache(callers.access_log)
    return callers.meanwhile(callers.keep_busy, repeat(LINES_IN_97_KB), COUNTING_CALLERS)


def digits(_: Rig, callers: Callers) -> AbstractContextManager[list[Call]]:
    """Each digit is a token, so these states have four times as many for their size as prose has."""
    callers.write_state = lambda lines: "".join(callers.chance.choices("0123456789", k=20 * lines))
    return callers.meanwhile(callers.keep_busy, repeat(LONG), FLOOD_CALLERS)


FLOODS: dict[str, Flood] = {
    f"{FLOOD_CALLERS} patient callers": patient_callers,
    "Arrivals at 5 times capacity": arrivals,
    f"{COUNTING_CALLERS} callers counting 97 KB": counts,
    f"{FLOOD_CALLERS} callers with digits": digits,
}


def quiet_key(rig: Rig) -> None:
    pass_seconds = PASS_TOKENS / rig.capacity.tokens_a_second
    table(
        "The quiet key, beside",
        "Bodies",
        "Answered",
        "Within three passes",
        f"95th percentile (a pass is {pass_seconds:.2f} s)",
        "Its long prose",
        "The flood",
    )
    for padded_bytes in (0, 1 << 20):
        for name, flood in FLOODS.items():
            with ExitStack() as flooding, rig.site() as site:
                quiet = site.other_callers()
                quiet.padded_bytes = site.callers.padded_bytes = padded_bytes
                flood_calls = flooding.enter_context(flood(rig, site.callers))
                time.sleep(BUILD_UP_S)
                probes = probe_steadily(site, quiet, rig.args.seconds)
                quiet.write_state = lambda _: PROSE
                prose = quiet.begin(SMALL).result()
                stopped = time.perf_counter()
                site.server.stop_now()
            calls = [call for call, _ in probes]
            prompt = sum(call.is_answered and passes <= 3 for call, passes in probes)
            row(
                name,
                "1 MiB" if padded_bytes else "As they are",
                answered(calls),
                f"{prompt / len(calls):.0%}",
                f"{statistics.quantiles([call.seconds for call in calls], n=20)[-1]:.2f} s",
                f"{prose.status}, {prose.tokens} tokens",
                outcomes([call for call in flood_calls if call.ended < stopped]),
            )


def probe_steadily(site: Site, callers: Callers, seconds: float) -> list[tuple[Call, int]]:
    probes = []
    for _ in range(round(seconds / QUIET_INTERVAL_S)):
        probes.append(callers.threads.submit(site.probe, callers))
        time.sleep(QUIET_INTERVAL_S)
    return [probe.result() for probe in probes]


def two_floods(rig: Rig) -> None:
    few = FLOOD_CALLERS // 10
    table("Two keys flood", f"{FLOOD_CALLERS} callers get", f"{few} callers get", "Share of capacity")
    for name, has_the_mix in [("With the same requests", True), ("The second with small ones only", False)]:
        with ExitStack() as flooding, rig.site(servers.PATIENCE_S) as site:
            first, second = site.callers, site.other_callers()
            sizes = second.mixed() if has_the_mix else repeat(SMALL)
            floods = [
                flooding.enter_context(first.meanwhile(first.keep_busy, first.mixed(), FLOOD_CALLERS)),
                flooding.enter_context(second.meanwhile(second.keep_busy, sizes, few)),
            ]
            time.sleep(BUILD_UP_S)
            opens = time.perf_counter()
            time.sleep(rig.args.seconds)
            closes = time.perf_counter()
            site.server.stop_now()
        tokens = [sum(call.tokens for call in calls if opens <= call.ended < closes) for calls in floods]
        possible = (closes - opens) * rig.capacity.tokens_a_second
        row(name, *(f"{own / sum(tokens):.1%}" for own in tokens), f"{sum(tokens) / possible:.0%}")
