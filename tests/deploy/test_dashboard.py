"""The page at `/`, in headless Chromium."""

import csv
import json
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from playwright.sync_api import expect
from support import EMBEDDER, MESSAGES, REPOSITORY, TEAM, TICKET, ask, free_port, run, serving, serving_at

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


def kill_backend(server):
    os.kill(server.get("/status").json()["backend"]["pid"], signal.SIGKILL)


def give_key(page, key):
    page.locator("#key").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("#watch")).to_be_visible()


def test_the_latest_restart_clears_with_the_key_that_showed_it(visit):
    port = free_port()
    with serving_at(port, key="first") as server:
        page = visit(server)
        give_key(page, "first")
        kill_backend(server)
        expect(page.locator("#latest")).to_contain_text("SIGKILL")
        page.get_by_role("button", name="Forget key").click()
        expect(page.locator("#latest")).to_be_hidden()
        assert "SIGKILL" not in page.content()
        give_key(page, "first")
        expect(page.locator("#latest")).to_contain_text("SIGKILL")
    with serving_at(port, key="second"):
        expect(page.locator("#key-problem")).to_have_text("That key is not valid.")
        expect(page.locator("#latest")).to_be_hidden()


def test_it_says_when_the_whole_server_has_restarted_and_not_when_a_backend_has(visit):
    port = free_port()
    with serving_at(port) as server:
        page = visit(server)
        expect(page.locator("#restarts")).to_have_text("0 backend restarts")
        kill_backend(server)
        expect(page.locator("#restarts")).to_have_text("1 backend restart")
        expect(page.locator("#server-restart")).to_be_hidden()
    with serving_at(port):
        expect(page.locator("#server-restart")).to_contain_text("The server restarted at")
        expect(page.locator("#restarts")).to_have_text("0 backend restarts")
        expect(page.locator("#latest")).to_be_hidden()


def test_another_replica_behind_a_proxy_is_no_restart(visit, server):
    other = server.get("/status").json() | {"pid": 1, "uptime_seconds": 3600, "restarts": 7}
    page = visit(server)
    expect(page.locator("#watch")).to_be_visible()
    page.route("**/status", lambda route: route.fulfill(json=other))
    expect(page.locator("#restarts")).to_have_text("7 backend restarts")
    expect(page.locator("#server-restart")).to_be_hidden()
    page.unroute_all(behavior="ignoreErrors")


def test_on_a_phone_the_playground_comes_first_and_the_whole_cause_is_shown(visit):
    with serving() as server:
        page = visit(server, viewport={"width": 320, "height": 640})
        kill_backend(server)
        latest = page.locator("#latest")
        expect(latest).to_contain_text("killed by SIGKILL")
        assert latest.evaluate("p => p.scrollWidth <= p.clientWidth && p.scrollHeight <= p.clientHeight")
        expect(page.locator("#watch")).to_be_visible()
        expect(page.locator("#state-text")).to_be_in_viewport(ratio=1)


def test_the_apis_page_is_also_at_docs_with_a_slash_and_its_links_work(visit, server):
    page = visit(server)
    playground = page.url
    page.goto(f"{playground}docs/")
    expect(page.locator("h1")).to_have_text("Gavel's API")
    document = page.get_by_role("link", name="openapi.json", exact=True).evaluate("link => link.href")
    assert document == f"{playground}openapi.json"
    page.get_by_role("link", name="Playground").click()
    expect(page).to_have_url(playground)


def ask_team(server, states):
    request = {"states": states, "questions": json.loads(TEAM.read_text())}
    results = server.post("/v1/systemone/batch", json=request).raise_for_status().json()["results"]
    return [result["answers"]["team"] for result in results]


def test_it_shows_a_heads_answers_beside_its_labels(visit, head):
    with MESSAGES.open(newline="") as file:
        rows = list(csv.DictReader(file))
    labels = Counter(row["team"] for row in rows)
    with serving("--fitted", head, model=EMBEDDER) as server:
        page = visit(server, viewport={"width": 320, "height": 640})
        expect(page.locator(".head-answers")).to_have_text("0")
        expect(page.locator(".head-unfamiliar")).to_have_text("–")
        answers = ask_team(server, [row["text"] for row in rows[:19]] + ["§§§ 0000"])
        chosen = Counter(answer["choice"] for answer in answers)
        [status] = server.get("/status").json()["heads"]
        expect(page.locator(".head-answers")).to_have_text("20")
        expect(page.locator(".head-file")).to_have_text(answers[0]["x_fitted"])
        cells = [
            cell
            for option in answers[0]["probabilities"]
            for cell in (option, "", f"{chosen[option] / 20:.1%}", f"{labels[option] / len(rows):.1%}")
        ]
        expect(page.locator(".head td")).to_have_text(cells)
        confidence = sum(answer["confidence"] for answer in answers) / 20
        expect(page.locator(".head-confidence")).to_have_text(f"{confidence:.2f}")
        unfamiliar = sum(answer["x_familiarity"] < 0.05 for answer in answers) / 20
        expect(page.locator(".head-unfamiliar")).to_have_text(f"{unfamiliar:.1%}")
        expect(page.locator(".head-expected")).to_have_text(
            f"{status['expected_unfamiliar_share']:.1%} expected"
        )
        expect(page.locator("#decision-log")).to_be_hidden()
        assert page.locator("html").evaluate("html => html.scrollWidth") == 320


def test_it_warns_of_unfamiliar_texts_once_there_are_enough_to_mean_it(visit, head):
    junk = "§§§ 0000"
    with serving("--fitted", head, model=EMBEDDER) as server:
        page = visit(server)
        assert ask_team(server, [junk] * 50)[0]["x_familiarity"] < 0.05
        expect(page.locator(".head-unfamiliar")).to_have_text("100.0%")
        expect(page.locator(".head-drift")).to_be_hidden()
        ask_team(server, [junk] * 50)
        expect(page.locator(".head-drift")).to_be_visible()


def test_a_head_of_version_1_is_shown_without_what_it_does_not_record(visit):
    with serving("--fitted", REPOSITORY / "tests/fixtures/stored/decider-1.fitted") as server:
        page = visit(server)
        expect(page.locator(".head-expected").first).to_have_text("fit it again to measure this")
        expect(page.locator(".head td:last-child").first).to_have_text("–")
        assert "NaN" not in page.locator("#heads").inner_text()


def test_it_shows_the_lines_that_a_full_disk_drops_from_the_decision_log(visit):
    with serving("--decision-log", "/dev/full") as server:
        page = visit(server)
        expect(page.locator("#decision-log")).to_have_text("Decision log: 0 lines written, 0 dropped.")
        server.post("/v1/systemone", json=TICKET).raise_for_status()
        expect(page.locator("#decision-log.alarm")).to_contain_text("1 dropped, because the disk was full")
        expect(page.locator("#heads")).to_be_hidden()
