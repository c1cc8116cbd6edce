"""What the double counts, against what --memory-cap promises."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from card import MIB, Card
from support import FIXTURES, serve, wait_for

CAP = 640 * MIB
# With this, a prompt is short enough for each of its heights to have a kernel of its own.
BRIEF = {"q": {"type": "noul", "instructions": "Late?"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    card = Card.create(tmp_path_factory.mktemp("card"))
    flags = [
        "--memory-cap",
        f"{CAP // MIB}MiB",
        "--max-tokens",
        "64",
        "--max-rows",
        "4",
        "--prefix-cache",
        "0",
    ]
    with serve(card, FIXTURES / "kev-full", *flags) as it:
        yield it
    assert card.peak_bytes <= CAP


def held(server):
    (holder,) = server.card.holders()
    return holder.bytes, holder.tensor_bytes


def test_memory_is_flat_over_a_thousand_requests(server):
    server.ask(questions=BRIEF)
    before, copies = held(server), server.card.copies_to_host
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda number: server.ask(str(number), BRIEF), range(1000)))
    # No pass holds more than the four callers' requests, and each ends in a copy.
    assert server.card.copies_to_host >= copies + 250
    assert held(server) == before
    assert server.status()["restarts"] == 0
    assert server.card.peak_bytes <= CAP


def test_what_cublas_takes_beyond_its_reserve_counts_against_the_cap(server):
    start, _ = held(server)
    server.card.cublas_kernel_bytes = 28 * MIB
    most_reported = 0
    # Each new height makes cuBLAS load kernels, until they leave no room for the pool.
    for digits in range(1, 32):
        response = server.post("7" * digits, BRIEF)
        status = server.status()
        if status["history"] or not response.is_success:
            break
        most_reported = status["backend"]["memory"]["peak"]
    else:
        pytest.fail("the cap was never reached")
    server.card.cublas_kernel_bytes = 0
    record = wait_for(lambda: server.status()["history"], "the record")[-1]
    assert record["cause"] == "oom" and "--memory-cap is 640.0 MiB, so raise the cap" in record["message"]
    assert start + 64 * MIB < most_reported <= server.card.peak_bytes <= CAP
    wait_for(lambda: server.post().is_success, "a new backend")
