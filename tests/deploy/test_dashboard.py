"""The page at `/`, in headless Chromium."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from playwright.sync_api import expect
from support import TICKET, ask, run, serving

MARKUP = "<img src=x onerror=alert(1)> it's $HOME"


def test_the_bars_are_the_servers_probabilities_and_the_plots_follow(visit, server):
    page = visit(server)
    expect(page.locator("#state")).to_have_text("ready")
    ask(page)
    answers = server.post("/v1/systemone", content=page.locator("#request").input_value()).json()["answers"]
    expected = [p for answer in answers.values() for p in answer["probabilities"].values()]
    expect(page.locator(".option > :last-child")).to_have_text([f"{100 * p:.1f}%" for p in expected])
    drawn = page.locator(".fill").evaluate_all(
        "bars => bars.map(b => b.offsetWidth / b.parentNode.offsetWidth)"
    )
    assert drawn == pytest.approx(expected, abs=0.01)
    expect(page.locator("#answered")).to_have_text(str(server.get("/status").json()["requests"]["answered"]))
    for plot in ("rate", "latency", "wait", "queue", "backlog", "shed"):
        assert page.locator(f"#{plot} path").get_attribute("d").startswith("M")


def test_it_says_when_requests_are_turned_away(visit):
    with serving("--max-queue", "1") as server, ThreadPoolExecutor(2) as callers:
        page = visit(server)
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator("#shedding")).to_be_hidden()
        backend = server.get("/status").json()["backend"]["pid"]
        os.kill(backend, signal.SIGSTOP)
        try:
            calls = [callers.submit(server.post, "/v1/systemone", json=TICKET) for _ in range(2)]
            assert next(as_completed(calls)).result().status_code == 503
        finally:
            os.kill(backend, signal.SIGCONT)
        expect(page.locator("#shedding")).to_be_visible()
        expect(page.locator("#unanswered")).to_have_text("0 refused, 1 turned away, 0 failed")


def test_text_stays_text_in_the_page_and_in_the_curl_line(visit, server):
    page = visit(server)
    page.locator("#state-text").fill(MARKUP)
    page.locator("[name=id]").first.fill(MARKUP)
    page.locator("[name=criteria]").first.fill(f"{MARKUP}\nother")
    ask(page)
    expect(page.locator(".option").first).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    pasted = json.loads(run("sh", "-c", page.locator("#curl").text_content() + " --silent"))
    assert list(pasted["answers"][MARKUP]["probabilities"]) == [MARKUP, "other"]


def test_edited_json_is_sent_as_written_and_a_refusal_is_shown(visit, server):
    page = visit(server)
    written = '{"state": {"2": 1.0, "1": 12345678901234567890}, "<b>questions</b>": {}}'
    page.get_by_text("Request as JSON").click()
    page.locator("#request").fill(written)
    with page.expect_request("**/v1/systemone") as sent:
        ask(page)
    assert sent.value.post_data == written
    expect(page.locator("#answers")).to_contain_text("<b>questions</b>: unknown field")


def test_it_fits_a_phone_and_follows_the_colour_scheme(visit, server):
    backgrounds = set()
    for scheme in ("light", "dark"):
        page = visit(server, viewport={"width": 320, "height": 640}, color_scheme=scheme)
        page.locator("[name=id]").first.fill("long" * 40)
        ask(page)
        expect(page.locator(".answer")).to_have_count(3)
        assert page.locator("html").evaluate("html => html.scrollWidth") == 320
        backgrounds.add(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
    assert len(backgrounds) == 2


def test_it_asks_for_the_key_and_never_shows_it(visit):
    with serving(key="open-sesame") as server:
        page = visit(server)
        page.locator("#key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#key-problem")).to_have_text("That key is not valid.")
        expect(page.locator("#watch")).to_be_hidden()
        page.locator("#key").fill("open-sesame")
        page.keyboard.press("Enter")
        page.reload()
        expect(page.locator("#watch")).to_be_visible()
        ask(page)
        expect(page.locator(".answer")).to_have_count(3)
        assert "open-sesame" not in page.content()
        line = page.locator("#curl").text_content() + " --fail --silent"
        assert "answers" in json.loads(run("sh", "-c", line, variables={"GAVEL_API_KEY": "open-sesame"}))


def test_it_shows_a_restart_with_its_cause_and_a_server_that_hangs_or_is_gone(visit):
    with serving() as server:
        page = visit(server)
        server.post("/v1/systemone", json=TICKET).raise_for_status()
        status = server.get("/status").json()
        os.kill(status["backend"]["pid"], signal.SIGKILL)
        expect(page.locator("#history .pill")).to_have_text("crash")
        expect(page.locator("#history")).to_contain_text("killed by SIGKILL")
        os.kill(status["pid"], signal.SIGSTOP)
        try:
            expect(page.locator("#state")).to_have_text("unreachable")
        finally:
            os.kill(status["pid"], signal.SIGCONT)
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator("#gone")).to_be_hidden()
    expect(page.locator("#gone")).to_be_visible()
    ask(page)
    expect(page.locator("#answers")).to_have_text("The server does not answer.")
