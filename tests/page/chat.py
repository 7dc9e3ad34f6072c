"""The page as a person finds it, on a server whose model says what it is told."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.server.harness import PARROT, launch
from tests.server.parrot import write_tokenizer

KEY = "open sesame"
ROOT = "/under/here"
PATIENCE_MS = 30_000
ENDLESS = "and on "
# The parrot repeats its prompt, so the reply is the last message. With no end token it goes on,
# and a message that closes reasoning finds it opened. The others follow the end token, since a
# template may not drop them.
TEMPLATE = (
    "{% set text = messages[-1].content %}{{ text }}"
    f"{{% if text != '{ENDLESS}' %}}</s>"
    "{{ messages[:-1] | map(attribute='content') | join }}.{% endif %}"
    "{% if '</think>' in text %}<think>{% endif %}"
)


@contextmanager
def echo_server(folder, *flags):
    write_tokenizer(folder)
    settings = "--chat-template", TEMPLATE, "--reasoning-parser", "qwen3"
    pace = "--hf-overrides.step_seconds", "0.002", "--max-model-len", "100k"
    with launch(PARROT, folder, *settings, *pace, "--served-model-name", "<b>echo", *flags) as new:
        yield new.wait_until_ready()


class Chat:
    def __init__(self, browser, url, page=None, **options):
        """In a new profile, unless a `page` is given."""
        self.url = f"{url}/"
        self.page = page = (
            page or browser.new_context(reduced_motion="reduce", **options).new_page()
        )
        self.faults = []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", self._note_message)
        page.on("request", self._note_request)
        page.goto(self.url)
        self.draft = page.get_by_label("Message", exact=True)
        self.error = page.get_by_role("alert")
        self.turns = page.get_by_role("article")
        self.reply = page.get_by_role("article", name="Reply").last

    def _note_message(self, message):
        """The console also reports each 4xx, which tests cause on purpose."""
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def _note_request(self, request):
        own = r"(page/\w+\.(css|js|svg)|metrics|tokenize|v1/models|v1/chat/completions)?"
        if not re.fullmatch(re.escape(self.url) + own, request.url):
            self.faults.append(f"fetched {request.url}")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def give_key(self, key):
        expect(self.page.get_by_label("API key")).to_be_focused()
        self.page.keyboard.insert_text(key)
        self.page.keyboard.press("Enter")

    def offer_pictures(self):
        """The parrot cannot see, so its card is made to say that it can."""
        card = {"id": "<b>echo", "input_modalities": ["text", "image"]}

        def answer(route):
            if route.request.headers.get("authorization"):
                return route.fulfill(json={"data": [card]})
            return route.continue_()

        self.page.context.route("**/v1/models", answer)
        self.reload()

    def another_tab(self, *, duplicate=False):
        """A page that this one opens starts with a copy of its session storage, as a duplicate."""
        with self.page.context.expect_page() as opened:
            self.page.evaluate("(how) => void open('', '', how)", "" if duplicate else "noopener")
        other = Chat(None, self.url.removesuffix("/"), opened.value)
        if not duplicate:
            other.give_key(KEY)
        return other

    def reload(self):
        self.page.reload()
        expect(self.page.get_by_label("Model", exact=True)).to_be_visible()

    def send(self, text):
        """Returns the body of the request."""
        self.draft.fill(text)
        with self.page.expect_request("**/chat/completions") as sent:
            self.button("Send").click()
        return sent.value.post_data_json

    def say(self, text):
        body = self.send(text)
        expect(self.button("Send")).to_be_visible()
        return body
