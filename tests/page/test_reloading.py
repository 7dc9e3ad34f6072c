"""What the chat page keeps across a reload and between tabs, and what it says of a full context."""

import io
import json
import random
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.page.chat import ENDLESS, KEY, ROOT, Chat

pytestmark = pytest.mark.slow

REPLY = 'data: {"choices": [{"delta": {"content": "noise"}}]}\n\ndata: [DONE]\n\n'
FIRST_RELEASE_SETTINGS = {
    "system": "Be brief.\né🚂",
    "temperature": "0",
    "max_tokens": "9",
    "top_p": "0.5",
    "top_k": "3",
    "repetition_penalty": "1.1",
    "seed": "",
    "reasoning_effort": "low",
}
COUNT_RECORDS = """async () => {
    const result = (call) => new Promise((done) => (call.onsuccess = () => done(call.result)));
    const database = await result(indexedDB.open("stoker"));
    return result(database.transaction("records").objectStore("records").count());
}"""


@pytest.fixture
def fresh(browser, echo):
    """A profile of its own."""
    chat = Chat(browser, echo.url + ROOT)
    chat.give_key(KEY)
    expect(chat.page.locator("#model")).to_be_visible()
    yield chat
    chat.page.context.close()
    assert chat.faults == []


def attach(chat, side):
    """A square of noise, which takes three bytes a pixel."""
    if chat.button("Add pictures").is_hidden():
        chat.offer_pictures()
    pixels, file = random.Random(0).randbytes(3 * side**2), io.BytesIO()
    Image.frombytes("RGB", (side, side), pixels).save(file, "PNG", compress_level=0)
    picture = {"name": "a.png", "mimeType": "image/png", "buffer": file.getvalue()}
    chat.page.locator("#chooser").set_input_files(picture)
    expect(chat.button("Remove picture").last.locator("img")).to_have_js_property(
        "naturalWidth", side
    )


def ask_about_picture(chat):
    """The parrot cannot see, so the page's `fetch` answers once for it."""
    swap = """(text) => {
        const real = fetch;
        window.fetch = (path, options) => {
            if (!options.body) return real(path, options);
            window.fetch = real;
            return Promise.resolve(new Response(text));
        };
    }"""
    chat.page.evaluate(swap, REPLY)
    chat.draft.fill("what?")
    chat.draft.press("Enter")
    expect(chat.reply.locator("footer")).to_be_visible()


def settings(chat):
    return chat.page.evaluate("Object.fromEntries(new FormData(document.forms.settings))")


def test_a_reload_keeps_a_running_reply_and_the_draft(chat):
    chat.send(ENDLESS)
    expect(chat.reply).to_contain_text(ENDLESS * 2)
    chat.draft.fill("next,\nplease")
    chat.reload()
    expect(chat.turns).to_contain_text([ENDLESS, re.compile(f"({ENDLESS}){{2}}.*Cut short")])
    expect(chat.draft).to_have_value("next,\nplease")
    assert len(chat.say("go on")["messages"]) == 3


def test_a_question_with_no_word_of_its_reply_goes_back_into_the_box(chat):
    chat.page.evaluate("void (window.fetch = () => new Promise(() => {}))")
    chat.draft.fill("first")
    chat.draft.press("Enter")
    chat.draft.fill("second")
    for _ in range(2):
        chat.reload()
        expect(chat.draft).to_have_value("first\n\nsecond")
    assert chat.turns.count() == 0


def test_a_full_context_names_the_pages_own_remedies(chat):
    chat.say("a" * 100_001)
    expect(chat.error).to_have_text(re.compile(r"holds 100000 tokens, .* or start a new chat\.$"))
    chat.page.get_by_label("Max tokens").fill("100001")
    chat.say("a")
    expect(chat.error).to_contain_text("lower Max tokens")
    chat.page.get_by_label("Max tokens").fill("")


def test_a_photo_beyond_the_quota_is_kept_until_a_new_chat(fresh):
    fresh.say("before")
    attach(fresh, 1300)
    fresh.reload()
    expect(fresh.button("Remove picture")).to_have_count(1)
    ask_about_picture(fresh)
    fresh.reload()
    expect(fresh.turns).to_contain_text(["before", "before", "what?", "noise"])
    expect(fresh.turns.get_by_role("img")).to_have_js_property("naturalWidth", 1300)
    expect(fresh.button("Remove picture")).to_have_count(0)
    fresh.button("New chat").click()
    fresh.reload()
    assert fresh.page.evaluate(COUNT_RECORDS) == 0


def test_text_beyond_the_quota_is_kept(fresh):
    fill = """() => {
        for (let size = 1 << 23, key = 0; size > 99; size >>= 1) {
            try { sessionStorage.setItem(key++, "a".repeat(size)) } catch {}
        }
    }"""
    fresh.say("short")
    fresh.page.evaluate(fill)
    fresh.say("long" * 99)
    fresh.draft.fill("draft" * 99)
    fresh.reload()
    expect(fresh.turns).to_contain_text(["short", "short", "long" * 99, "long" * 99])
    expect(fresh.draft).to_have_value("draft" * 99)

    fresh.page.evaluate("void (IDBObjectStore.prototype.put = null)")
    fresh.draft.fill("other" * 99)
    expect(fresh.page.get_by_role("status")).to_contain_text("refuses to save the draft")
    fresh.draft.fill("")
    expect(fresh.page.get_by_role("status")).to_be_hidden()


def test_a_duplicated_tab_has_its_own_pictures_and_a_closed_ones_expire(fresh):
    attach(fresh, 2)
    ask_about_picture(fresh)
    twin = fresh.another_tab(duplicate=True)
    expect(twin.turns.get_by_role("img")).to_have_js_property("naturalWidth", 2)
    fresh.button("New chat").click()
    twin.reload()
    expect(twin.turns.get_by_role("img")).to_have_js_property("naturalWidth", 2)

    twin.page.goto("about:blank")
    fresh.page.add_init_script("const now = Date.now; Date.now = () => now() + 8 * 86400e3")
    fresh.reload()
    assert 0 in (fresh.page.evaluate(COUNT_RECORDS) for _ in range(1000))
    twin.page.goto(twin.url)
    expect(twin.error).to_contain_text("not kept 1 of the pictures")
    expect(twin.turns).to_contain_text(["what?", "noise"])


def test_the_first_releases_settings_open_whole_and_no_tab_erases_anothers(fresh):
    old = FIRST_RELEASE_SETTINGS
    store = "([key, text]) => localStorage.setItem(key, text)"
    fresh.page.evaluate(store, [f"stoker:{ROOT}/:settings", json.dumps(old)])
    fresh.reload()
    assert settings(fresh) == old

    second = fresh.another_tab()
    fresh.page.get_by_label("System prompt").fill("Rhyme.")
    fresh.page.get_by_label("Top k").fill("")
    second.page.get_by_label("Temperature").fill("1")
    fresh.reload(), second.reload()
    assert settings(fresh) == old | {"system": "Rhyme.", "top_k": ""}
    assert settings(second) == old | {"temperature": "1"}
    second.page.evaluate("sessionStorage.clear()")  # which makes it a new tab
    second.page.reload()
    second.give_key(KEY)
    assert settings(second) == old | {"system": "Rhyme.", "top_k": "", "temperature": "1"}


def test_the_chosen_model_is_kept(fresh):
    cards = {"data": [{"id": "base"}, {"id": "tuned"}]}
    fresh.page.route("**/v1/models", lambda route: route.fulfill(json=cards))
    fresh.reload()
    fresh.page.get_by_label("Model").select_option("tuned")
    fresh.reload()
    assert fresh.say("hi")["model"] == "tuned"
