"""The playground keeps one request behind its form, its JSON and its snippets."""

import json
import os
import re
import signal
import sys

import pytest
from playwright.sync_api import expect
from support import EMBEDDER, MODEL, TEAM, ask, run, serving, url_of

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


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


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


SLIPS = {
    '{\n  "a": "x",\n}': "line 2, column 11: remove this comma before }",
    '["a", "b",]': "line 1, column 10: remove this comma before ]",
    '{\n  "a": "x,\n  "b": "y"\n}': "line 2, column 8: this quote is not closed on its line",
    '{"a": "say "hi" now"}': 'line 1, column 12: write a quote inside text as \\"',
    "{\n  “a”: “x”\n}": "line 2, column 3: JSON takes straight double quotes, not “",
    '{"😀": "x”}': "line 1, column 9: JSON takes straight double quotes, not ”",
    "{'a': 1}": "line 1, column 2: JSON takes straight double quotes, not '",
    "{a: 1}": "line 1, column 2: a name in double quotes should be here",
    '{"a": 1': "line 1, column 8: it ends where a comma or } should be",
}


def test_a_slip_in_a_json_state_gets_a_note_with_its_place_and_plain_text_gets_none(visit, server):
    page = visit(server)
    for text, place in SLIPS.items():
        page.locator("#state-text").fill(text)
        expect(page.locator("#state-note")).to_contain_text(f"sent as text because of a mistake at {place}.")
        assert request_of(page)["state"] == text
    ask(page)
    expect(page.locator(".answer")).to_have_count(3)
    for text in (
        "[urgent] Call me",
        "{name} has left",
        "[2024-01-05] Late",
        '{"a": [1, -2e3, "\\u00e9\\n", {}]}',
    ):
        page.locator("#state-text").fill(text)
        expect(page.locator("#state-note")).to_be_hidden()


def test_the_same_slip_is_placed_in_the_options_the_question_and_the_json(visit, server):
    page = visit(server)
    before = server.get("/status").json()["requests"]["total"]
    question = page.locator(".question").first
    for text, place in SLIPS.items():
        question.locator("[name=criteria]").fill(text)
        expect(question.locator(".problem")).to_contain_text(place)
    page.reload()
    ask(page)
    expect(question.locator("[name=criteria]")).to_have_value(text)
    expect(question.locator("[name=criteria]")).to_be_focused()
    assert server.get("/status").json()["requests"]["total"] == before
    question.locator("[name=instructions]").fill(text)
    expect(question.locator(".note")).to_contain_text(place)
    page.get_by_text("Request as JSON").click()
    page.locator("#request").fill(text)
    expect(page.locator("#form-problem")).to_contain_text(place)


@pytest.mark.parametrize(
    ("pasted", "offer", "expected"),
    [
        (PASTED, "Use it as the request", PASTED),
        (PASTED["questions"], "Use it as the questions", {"state": "", "questions": PASTED["questions"]}),
    ],
)
def test_a_request_pasted_as_the_state_is_offered_as_the_request(visit, server, pasted, offer, expected):
    page = visit(server)
    page.locator("#state-text").fill('{"questions": ["Where is it?"], "type": "choice"}')
    expect(page.locator("#offer")).to_be_hidden()
    page.locator("#state-text").fill(json.dumps(pasted))
    before = request_of(page)
    press(page, offer)
    assert request_of(page) == expected
    expect(page.locator("#offer")).to_be_hidden()
    press(page, "Undo")
    assert request_of(page) == before


def test_changing_a_type_loses_neither_options_nor_descriptions(visit, server):
    page = visit(server)
    described = {"type": "noul", "instructions": "Late?", "criteria": {"true": "Overdue", "false": "On time"}}
    listed = {"type": "choice", "instructions": "Late?", "criteria": {"very": "A week", "barely": None}}
    paste(page, {"state": "Hi", "questions": {"late": described}})

    def change_to(kind):
        page.locator("[name=type]").select_option(kind)
        page.reload()
        return request_of(page)["questions"]["late"]

    change_to("choice")
    page.locator("[name=criteria]").fill("very: A week\nbarely")
    assert change_to("noul") == described
    assert change_to("score")["criteria"] == ["very: A week", "barely"]
    assert change_to("noul") == described
    # What is set aside also outlasts JSON that is broken for a moment.
    whole = page.locator("#request").input_value()
    page.get_by_text("Request as JSON").click()
    page.locator("#request").fill(whole[:-1])
    page.locator("#request").fill(whole)
    assert change_to("choice") == listed


def test_a_choice_made_a_noul_sends_no_options_and_gets_them_back(visit, server):
    page = visit(server)
    example = request_of(page)
    page.locator("[name=type]").first.select_option("noul")
    assert "criteria" not in request_of(page)["questions"]["team"]
    page.reload()
    page.locator("[name=type]").first.select_option("choice")
    assert request_of(page) == example


def test_undo_outlasts_a_reload_and_typing_and_redo_brings_back_what_was_typed(visit, server):
    page = visit(server)
    page.locator("#state-text").fill("Mine")
    press(page, "Start over")
    press(page, "Start over")
    page.reload()
    page.locator("#state-text").fill("Since")
    press(page, "Undo")
    expect_everywhere(page, "Mine")
    page.reload()
    press(page, "Redo")
    expect_everywhere(page, "Since")


def test_undoing_a_removal_keeps_what_was_typed_since(visit, server):
    page = visit(server)
    example = request_of(page)
    page.locator("[name=remove]").nth(1).click()
    page.locator("#state-text").fill("Since")
    press(page, "Undo")
    assert request_of(page) == example | {"state": "Since"}
    assert list(request_of(page)["questions"]) == list(example["questions"])


def test_the_keyboard_keeps_its_place(visit, server):
    page = visit(server)
    button = page.locator("#submit")
    button.press("Enter")
    expect(page.locator(".answer")).to_have_count(3)
    expect(button).to_be_focused()
    page.locator("[name=instructions]").first.press("Enter")
    expect(page.locator("#waiting")).to_be_hidden()
    expect(page.locator("[name=instructions]").first).to_be_focused()
    page.locator("[name=remove]").first.press("Enter")
    expect(page.locator("#undo")).to_be_focused()
    page.keyboard.press("Enter")
    expect(button).to_be_focused()
    backend = server.get("/status").json()["backend"]["pid"]
    os.kill(backend, signal.SIGSTOP)
    try:
        page.keyboard.press("Enter")
        expect(page.locator("#waiting")).to_be_visible()
        expect(button).to_be_focused()
        page.locator("#cancel").press("Enter")
        expect(page.locator("#answers")).to_have_text("Cancelled.")
    finally:
        os.kill(backend, signal.SIGCONT)
    expect(button).to_be_focused()


def test_an_embedding_model_gets_an_example_that_it_answers_and_a_head_is_named(visit, head):
    with serving("--fitted", head, model=EMBEDDER) as server:
        page = visit(server)
        expect(page.locator("#embedding-note")).to_be_visible()
        example = request_of(page)
        [question] = example["questions"].values()
        assert all(question["criteria"].values())
        ask(page)
        expect(page.locator(".answer")).to_have_count(1)
        expect(page.locator(".fitted")).to_have_count(0)
        request = {"state": "Where is my parcel?", "questions": json.loads(TEAM.read_text())}
        answer = server.post("/v1/systemone", json=request).json()["answers"]["team"]
        paste(page, request)
        ask(page)
        expect(page.locator(".fitted")).to_contain_text(f"Fitted head {answer['x_fitted']}, familiarity")
        [shown] = re.findall(r"familiarity (\d\.\d+)", page.locator(".fitted").inner_text())
        assert float(shown) == pytest.approx(answer["x_familiarity"], abs=0.006)
        press(page, "Start over")
        assert request_of(page) == example


def test_the_example_follows_the_chosen_model_until_it_is_edited(visit, tmp_path):
    config = tmp_path / "gavel.toml"
    config.write_text(f"[models.router]\nmodel = '{EMBEDDER}'")
    with serving("--config", config) as server:
        page = visit(server)
        page.locator("#model").select_option("router")
        ask(page)
        expect(page.locator(".answer")).to_have_count(1)
        page.locator("#model").select_option("")
        expect(page.locator(".question")).to_have_count(3)
        page.locator("#state-text").fill("Mine")
        page.locator("#model").select_option("router")
        expect(page.locator("#embedding-note")).to_be_visible()
        expect(page.locator(".question")).to_have_count(3)
        expect_everywhere(page, "Mine")
