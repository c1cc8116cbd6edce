"""A browser, a server and a fitted head for the tests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import EMBEDDER, GAVEL, MESSAGES, PATIENCE, TEAM, run, serving, url_of

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need the program chromium, which is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def server():
    with serving() as client:
        yield client


@pytest.fixture(scope="session")
def head(tmp_path_factory):
    """A fitted file for the tiny embedding model, with the question of examples/team.json."""
    path = tmp_path_factory.mktemp("head") / "team.fitted"
    with serving(model=EMBEDDER) as server:
        flags = ["--questions", TEAM, "--column", "text", "--url", url_of(server)]
        # A model with random weights may give a head that is not worth serving, which takes --overwrite.
        run(GAVEL, "fit", MESSAGES, *flags, "--output", path, "--overwrite")
    return path


@pytest.fixture
def visit(browser):
    """Opens a server's page, and fails the test on a script error, a blocked asset or a request elsewhere."""
    pages, faults = [], []

    def open_page(server, **options):
        page = browser.new_page(**options)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url_of(server)) or faults.append(sent.url))
        page.goto(url_of(server))
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults
