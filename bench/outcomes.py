"""What became of calls, as the cells and rows of Markdown tables."""

import statistics
from collections import Counter

from traffic import BROKEN, HUNG_UP, Call


def require_answers(calls: list[Call]) -> None:
    if not all(call.is_answered for call in calls):
        raise SystemExit(f"a server that is not overloaded left requests unanswered: {outcomes(calls)}")


def span(calls: list[Call]) -> float:
    return max(call.ended for call in calls) - min(call.sent for call in calls)


def outcomes(calls: list[Call]) -> str:
    names = {200: "answered", HUNG_UP: "hung up", BROKEN: "lost the connection"}
    counts = sorted(Counter(call.status for call in calls).items())
    return ", ".join(f"{count} {names.get(status, f'got {status}')}" for status, count in counts)


def answered(calls: list[Call]) -> str:
    return f"{sum(call.is_answered for call in calls)} of {len(calls)}"


def median_seconds(calls: list[Call]) -> str:
    return f"{statistics.median(call.seconds for call in calls):.2f} s" if calls else "none"


def longest(calls: list[Call]) -> str:
    return f"{max(call.seconds for call in calls):.2f} s"


def table(*headings: str) -> None:
    print()
    row(*headings)
    print("|---" * len(headings) + "|", flush=True)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
