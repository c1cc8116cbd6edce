"""The manual's examples.

A block fenced as `bash` is run: a page's blocks in order, in one shell, in an empty folder that has
`examples/`, with a server of the tiny checkpoint in place of the one on port 8080. A block fenced as `sh`
installs, builds or starts something, so it is not run and only its `gavel` flags are checked. The README's
`python` block and the two walks need real models, so tests/python/test_first_minutes.py runs those.
"""

import os
import re
import shutil
from functools import cache

import pytest
from support import GAVEL, REPOSITORY, run, serving, url_of

PAGES = [
    *REPOSITORY.glob("*.md"),
    *sorted(REPOSITORY.glob("docs/*.md")),
    REPOSITORY / "examples" / "README.md",
]
WALKS = ("tutorial.md", "fit.md")
COMMANDS = re.findall(r"^  (?!help\b)([a-z]+)  ", run(GAVEL, "--help"), re.MULTILINE)


def blocks(page, language):
    return "".join(re.findall(f"^```(?:{language})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(REPOSITORY)))


@cache
def help_of(command):
    return run(GAVEL, command, "--help")


def unknown_flags(text):
    text = re.sub(r"'[^'\n]*'", "", text.replace("\\\n", " "))
    calls = re.findall(rf"\bgavel ({'|'.join(COMMANDS)})\b([^|;&#`\n]*)", text)
    used = [(command, flag) for command, rest in calls for flag in re.findall(r" (--[\w-]+)", rest)]
    return [
        (command, flag)
        for command, flag in used
        if flag not in re.findall(r"--[\w-]+", help_of(command).split("Examples:")[0])
    ]


@each([page for page in PAGES if blocks(page, "bash") and page.name not in WALKS])
def test_the_examples_run(page, tmp_path):
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    with serving() as server:
        script = re.sub(
            r"(127\.0\.0\.1|localhost):8080", server.base_url.netloc.decode(), blocks(page, "bash")
        )
        # A refusal from the server must fail the page too.
        script = 'curl() { command curl --fail-with-body "$@"; }\n' + script
        variables = {
            "GAVEL_URL": url_of(server),
            "GAVEL_PORT": str(server.base_url.port),
            "HOME": str(tmp_path),
        }
        variables["PATH"] = f"{GAVEL.parent}{os.pathsep}{os.environ['PATH']}"
        run("bash", "-euxo", "pipefail", "-c", script, cwd=tmp_path, variables=variables)


@each(PAGES)
def test_every_flag_and_linked_file_exists(page):
    assert unknown_flags(page.read_text()) == []
    links = re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_page_is_listed_in_the_readme_or_for_contributors():
    listed = (REPOSITORY / "README.md").read_text() + (REPOSITORY / "CONTRIBUTING.md").read_text()
    assert [page.name for page in REPOSITORY.glob("docs/*.md") if f"(docs/{page.name})" not in listed] == []


def test_every_command_has_a_heading():
    assert "pick" in COMMANDS
    headings = {anchor for page in PAGES for anchor in anchors(page)}
    assert [command for command in COMMANDS if f"gavel-{command}" not in headings] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_linked_heading_exists():
    links = [
        (page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#([^)]+)\)", page.read_text())
    ]
    assert links
    assert [f"{page.name}#{anchor}" for page, anchor in links if anchor not in anchors(page)] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_in_the_examples_of_the_help_exists(command):
    assert unknown_flags(help_of(command).split("Examples:")[1]) == []
