"""The playground keeps one request behind its form, its JSON and its snippets."""

import json
import os
import signal
import sys

from playwright.sync_api import expect
from support import MODEL, ask, run, serving, url_of

PASTED = {
    "state": {"order": 7, "note": "Late"},
    "questions": {
        "days": {"type": "choice", "instructions": "Days?", "criteria": dict.fromkeys(["none", "30", "7"])}
    },
    "orderings": 2,
}


def request_of(page):
    return json.loads(page.locator("#request").input_value())


def paste(page, request):
    page.get_by_text("Request as JSON").click()
    page.locator("#request").fill(json.dumps(request))


def expect_everywhere(page, state):
    expect(page.locator("#state-text")).to_have_value(state)
    assert request_of(page)["state"] == state
    assert state in page.locator("#curl").text_content()


def test_work_survives_a_reload_and_back(visit, server):
    page = visit(server)
    page.locator("#state-text").fill("Mine")
    page.get_by_role("button", name="Add a question").click()
    page.reload()
    expect_everywhere(page, "Mine")
    page.get_by_role("link", name="API").click()
    expect(page.locator("body")).to_contain_text("/v1/systemone/batch")
    page.go_back()
    expect_everywhere(page, "Mine")
    expect(page.locator(".question")).to_have_count(4)


def test_the_form_takes_on_pasted_json_and_keeps_what_it_has_no_field_for(visit, server):
    page = visit(server)
    paste(page, PASTED)
    expect(page.locator("[name=criteria]")).to_have_value("none\n30\n7")
    page.locator("[name=instructions]").fill("How long?")
    question = PASTED["questions"]["days"] | {"instructions": "How long?"}
    assert request_of(page) == PASTED | {"questions": {"days": question}}
    ask(page)
    expect(page.locator(".option > :first-child")).to_have_text(["none", "30", "7"])


def test_json_in_the_state_is_sent_as_json_until_the_box_is_cleared(visit, server):
    page = visit(server)
    expect(page.locator("#state-kind")).to_have_text("Sent as text")
    page.locator("#state-text").fill('{"a": 1}')
    expect(page.locator("#state-kind")).to_have_text("Sent as JSON")
    assert request_of(page)["state"] == {"a": 1}
    page.locator("#as-json").uncheck()
    assert request_of(page)["state"] == '{"a": 1}'


def test_a_mistake_marks_its_field_and_sends_nothing(visit, server):
    before = server.get("/status").json()["requests"]["total"]
    for index, name, text, message in [
        (1, "instructions", "", "Write the question."),
        (2, "criteria", "low\nlow", 'The level "low" is there twice.'),
        (0, "criteria", "red, green", "Put each option on a line of its own."),
        (1, "id", "team", "Another question has this id."),
    ]:
        page = visit(server)
        question = page.locator(".question").nth(index)
        question.locator(f"[name={name}]").fill(text)
        ask(page)
        expect(question.locator(".problem")).to_have_text(message)
        expect(question.locator("[aria-invalid=true]")).to_be_focused()
    assert server.get("/status").json()["requests"]["total"] == before


def test_an_edit_dims_the_answers_and_a_double_click_removes_one_question_with_undo(visit, server):
    page = visit(server)
    ask(page)
    expect(page.locator(".answer")).to_have_count(3)
    expect(page.locator(".outdated")).to_have_count(0)
    page.locator("[name=remove]").first.dblclick()
    expect(page.locator(".question")).to_have_count(2)
    expect(page.locator(".outdated")).to_have_count(1)
    page.get_by_role("button", name="Undo").click()
    expect(page.locator(".question")).to_have_count(3)
    expect(page.locator(".outdated")).to_have_count(0)


def test_the_python_snippet_gets_the_servers_answers(visit, server):
    page = visit(server)
    request = PASTED | {"state": {"text": 'a "b" \\ \n 😀 true', "flags": [True, None]}}
    paste(page, request)
    page.get_by_role("button", name="Python").click()
    printed = run(sys.executable, "-c", page.locator("#python").inner_text(), variables={"no_proxy": "*"})
    assert json.loads(printed) == server.post("/v1/systemone", json=request).json()["answers"]


def test_on_a_phone_a_slow_request_and_a_kill_are_in_view(visit):
    with serving() as server:
        page = visit(server, viewport={"width": 360, "height": 640})
        backend = server.get("/status").json()["backend"]["pid"]
        os.kill(backend, signal.SIGSTOP)
        try:
            ask(page)
            expect(page.locator("#elapsed")).to_be_in_viewport()
            page.get_by_role("button", name="Cancel").click()
            expect(page.locator("#answers")).to_have_text("Cancelled.")
        finally:
            os.kill(backend, signal.SIGKILL)
        expect(page.locator("#latest")).to_contain_text("killed by SIGKILL")
        expect(page.locator("#state")).to_have_text("ready")
        ask(page)
        for name in (".answer", "#state", "#latest"):
            expect(page.locator(name).first).to_be_in_viewport()


def test_a_wrong_or_huge_key_keeps_the_form_and_a_right_one_clears_the_error(visit):
    with serving(key="open-sesame") as server:
        page = visit(server)
        ask(page)
        expect(page.locator("#answers")).to_contain_text("needs a valid key")
        for key in ("wrong", "x" * 100_000):
            page.locator("#key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#key-problem")).to_contain_text("not valid")
        page.locator("#key").fill("open-sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#answers")).to_have_text("The key is accepted. Ask again.")
        page.get_by_role("button", name="Forget key").click()
        page.reload()
        expect(page.locator("#unlock")).to_be_visible()


def test_it_shows_each_model_and_asks_the_chosen_one(visit, tmp_path):
    config = tmp_path / "gavel.toml"
    config.write_text(f"[models.small]\nmodel = '{MODEL.with_name('llama')}'")
    with serving("--config", config) as server:
        page = visit(server)
        expect(page.locator("#each-model li")).to_have_count(2)
        page.locator("#model").select_option("small")
        ask(page)
        expect(page.locator("#answers")).to_contain_text("llama@")


def test_it_works_under_a_proxys_prefix(visit, server):
    page = visit(server)
    prefix = f"{url_of(server)}/team/gavel/"
    strays = []

    def forward(route):
        if not route.request.url.startswith(prefix):
            strays.append(route.request.url)
        route.fulfill(response=route.fetch(url=route.request.url.replace("/team/gavel/", "/")))

    page.goto("about:blank")
    page.route("**", forward)
    page.goto(prefix)
    ask(page)
    expect(page.locator(".answer")).to_have_count(3)
    expect(page.locator("#curl")).to_contain_text(f"{prefix}v1/systemone")
    page.get_by_role("link", name="API").click()
    expect(page).to_have_url(f"{prefix}docs")
    page.unroute_all(behavior="ignoreErrors")
    assert not strays
