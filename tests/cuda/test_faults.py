"""A fault of the GPU ends only the backend, and its record says why and what to do."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from card import MIB, Card, Fault
from support import F16_BOUND, FIXTURES, gap, refusal, serve, wait_for

CALLERS = 3
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    card = Card.create(tmp_path_factory.mktemp("card"))
    # A tiny model would never outgrow the pool's first step, and then no neighbour could hurt it.
    card.pool_step_bytes = 4096
    with serve(
        card, FIXTURES / "decider", "--max-tokens", "160", "--max-rows", "4", "--stall-timeout", "15s"
    ) as it:
        yield it


@contextmanager
def traffic(server, state):
    """Callers must get an answer or 503, and the front must stay live."""
    ended = threading.Event()

    def call():
        while not ended.is_set():
            # No request is sent twice, since one that meets two deaths is rightly refused.
            response = server.post(f"{next(NUMBERS)} {state}")
            assert response.status_code in (200, 503), response.text
            assert server.http.get("/livez").status_code == 200
            ended.wait(0 if response.is_success else 0.05)

    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(call) for _ in range(CALLERS)]
        try:
            yield
        finally:
            ended.set()
    for caller in callers:
        caller.result()


def incident(server, strike, relent=lambda: None, state="are late"):
    """Gives the record of the death that `strike` brings about under traffic, once a new backend serves."""
    expected = server.ask()
    before = server.status()
    with traffic(server, state):
        strike()
        wait_for(lambda: server.status()["history"] != before["history"], "a death")
        history = server.status()["history"]
        relent()
        wait_for(lambda: server.post(f"probe {next(NUMBERS)}").is_success, "a new backend")
    after = server.status()
    assert after["pid"] == before["pid"] and after["backend"]["pid"] != before["backend"]["pid"]
    assert [holder.pid for holder in server.card.holders()] == [after["backend"]["pid"]]
    assert server.card.most_holders == 1
    assert gap(server.ask(), expected) <= F16_BOUND
    # The newest come first, and a start may have failed since.
    return next(record for record in history if record["cause"] != "failed_start")


def assert_names_the_illegal_access(record):
    assert (record["cause"], record["last_words"]) == ("crash", [])
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in record["message"] and "dmesg" in record["message"]


@pytest.mark.parametrize("launches", [0, 5, 6, 7, 70])
def test_an_illegal_access_is_reported_as_the_drivers_error(server, launches):
    record = incident(server, lambda: server.card.inject(Fault.ILLEGAL_ADDRESS, launches))
    assert_names_the_illegal_access(record)


# Without traffic the fault has a fixed place in the pass, so different calls follow these launches.
@pytest.mark.parametrize("launches", range(12))
def test_an_illegal_access_has_its_advice_whichever_call_hears_of_it(server, launches):
    before = server.status()["history"]
    server.card.inject(Fault.ILLEGAL_ADDRESS, launches)
    assert server.post(f"{next(NUMBERS)} are late").status_code == 503
    wait_for(lambda: server.post(f"probe {next(NUMBERS)}").is_success, "a new backend")
    history = server.status()["history"]
    assert history != before
    assert_names_the_illegal_access(history[0])


def test_a_kernel_that_never_ends_is_a_stall(server):
    record = incident(server, lambda: server.card.inject(Fault.ENDLESS_KERNEL, 10))
    assert record["cause"] == "stall" and "--stall-timeout" in record["message"]


def test_memory_refused_on_an_empty_card_is_not_blamed_on_a_cap_or_a_neighbour(server):
    record = incident(server, lambda: server.card.inject(Fault.OUT_OF_MEMORY, 10))
    assert record["cause"] == "oom" and "the driver refused though the GPU has" in record["message"]


def fill(card):
    card.neighbour_bytes = card.total_bytes


def empty(card):
    card.neighbour_bytes = 0


def test_a_neighbour_that_fills_the_card_is_named(server):
    # States this long are kept in the prefix cache, which makes the pool grow.
    record = incident(server, lambda: fill(server.card), lambda: empty(server.card), state="7" * 100)
    assert record["cause"] == "oom" and "stop what else uses it" in record["message"]
    assert "--memory-cap" not in record["message"]


def test_another_error_of_cublas_on_a_nearly_full_card_keeps_its_name(server):
    def strike():
        server.card.neighbour_bytes = server.card.total_bytes - server.card.holders()[0].bytes - 64 * MIB
        server.card.inject(Fault.PRODUCT_NOT_SUPPORTED)

    record = incident(server, strike, lambda: empty(server.card))
    assert record["cause"] == "crash" and "CUBLAS_STATUS_NOT_SUPPORTED" in record["message"]


def test_an_allocation_that_a_synchronize_cures_costs_no_restart(server):
    expected = server.ask()
    restarts, refusals = server.status()["restarts"], server.card.refusals
    # This refuses each allocation once, be it Gavel's own or one inside an op of candle's.
    server.card.needs_synchronize = True
    try:
        assert gap(server.ask(), expected) <= F16_BOUND
    finally:
        server.card.needs_synchronize = False
    assert server.card.refusals > refusals + 10
    assert server.status()["restarts"] == restarts


@pytest.mark.parametrize(("version", "name"), [(12040, "12.4"), (12090, "12.9")])
def test_an_old_driver_is_named_with_the_one_that_is_needed(card, version, name):
    card.driver_version = version
    assert f"driver supports CUDA {name}, and this build needs 13.0" in refusal(card)


def test_a_full_card_stops_the_start(card):
    fill(card)
    assert "other processes have filled the GPU's memory" in refusal(card)


def test_a_fault_during_the_start_is_reported_and_is_no_panic(card):
    card.inject(Fault.ILLEGAL_ADDRESS, 12)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in refusal(card)
