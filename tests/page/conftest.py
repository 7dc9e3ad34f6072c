import os
import shutil

import pytest

pytest.importorskip("playwright", reason="install the test-all extra")

from playwright.sync_api import expect, sync_playwright

from tests.page.chat import KEY, PATIENCE_MS, ROOT, Chat, echo_server

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
STAY_LOCAL = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, its thread can start no other event loop."""
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        pytest.skip("There is no Chromium: install one, or name it in CHROMIUM.")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", *STAY_LOCAL]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    flags = "--api-key", KEY, "--root-path", ROOT
    with echo_server(tmp_path_factory.mktemp("echo"), *flags) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def tab(browser, echo):
    """One for all tests, as a new tab costs more than a test."""
    chat = Chat(browser, echo.url + ROOT, permissions=["clipboard-read", "clipboard-write"])
    chat.give_key(KEY)
    return chat


@pytest.fixture
def chat(tab):
    tab.button("New chat").click()
    tab.draft.fill("")
    yield tab
    assert tab.faults == []
