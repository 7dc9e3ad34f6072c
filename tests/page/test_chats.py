"""Several conversations and several models on the chat page, and changing what was said."""

import pytest
from playwright.sync_api import expect

from tests.page.chat import ENDLESS, KEY, ROOT, Chat
from tests.pooling.tiny import write, write_modules
from tests.server.harness import STOKER, launch
from tests.support.checkpoints import random_model, save

pytestmark = pytest.mark.slow


@pytest.fixture
def fresh(browser, echo):
    chat = Chat(browser, echo.url + ROOT)
    chat.give_key(KEY)
    yield chat
    chat.page.context.close()
    assert chat.faults == []


def titles(chat):
    return chat.page.locator("#chat-list [data-id]")


def said(chat):
    return chat.page.locator(".turn.user")


def test_chats_are_listed_reopened_in_any_tab_and_deleted(fresh):
    fresh.say("<i>first")
    fresh.button("New chat").click()
    expect(fresh.turns).to_have_count(0)
    fresh.button("Undo").click()
    fresh.say("more")
    fresh.button("New chat").click()
    fresh.say("second")
    expect(titles(fresh)).to_have_text(["second", "<i>first"])

    other = fresh.another_tab()
    other.button("<i>first").click()
    expect(said(other)).to_have_text(["<i>first", "more"])
    other.button("Delete the chat: <i>first").click()
    expect(titles(fresh)).to_have_text(["second"])
    expect(other.turns).to_have_count(0)
    other.button("Undo").click()
    expect(said(other)).to_have_text(["<i>first", "more"])
    expect(titles(fresh)).to_have_count(2)


def test_two_tabs_that_go_on_with_one_chat_both_keep_theirs(fresh):
    fresh.say("start")
    other = fresh.another_tab()
    other.button("start").click()
    expect(said(other)).to_have_count(1)
    other.say("left")
    fresh.say("right")
    expect(titles(fresh)).to_have_count(2)
    for title, last in zip(titles(fresh).all()[::-1], ("left", "right"), strict=True):
        title.click()
        expect(said(fresh)).to_have_text(["start", last])


def test_a_turn_is_retried_edited_and_deleted_and_each_is_undone(fresh):
    for text in "abc":
        fresh.say(text)
    with fresh.page.expect_request("**/chat/completions") as sent:
        fresh.button("Retry").nth(1).click()
    assert [each["content"] for each in sent.value.post_data_json["messages"]] == [*"aab"]
    expect(said(fresh)).to_have_text([*"ab"])
    fresh.button("Undo").click()
    expect(said(fresh)).to_have_text([*"abc"])

    fresh.button("Edit").nth(1).click()
    fresh.page.keyboard.type("x\n")
    expect(fresh.turns).to_contain_text(["a", "a", "bx", "bx"])
    expect(fresh.button("Undo")).to_be_visible()
    fresh.button("Delete").first.click()
    expect(said(fresh)).to_have_text(["bx"])
    expect(titles(fresh)).to_have_text(["bx"])
    fresh.button("Undo").click()
    expect(titles(fresh)).to_have_text(["a"])
    fresh.reload()
    expect(said(fresh)).to_have_text(["a", "bx"])


def test_an_edit_that_is_refused_loses_nothing_and_a_running_reply_is_kept(fresh):
    fresh.say("a")
    fresh.button("Edit").click()
    fresh.page.get_by_label("Your question").fill("b" * 100_001)
    fresh.button("Ask again").click()
    expect(fresh.error).to_contain_text("context")
    expect(said(fresh)).to_have_text(["a"])
    assert len(fresh.draft.input_value()) == 100_001

    fresh.send(ENDLESS)
    expect(fresh.reply).to_contain_text(ENDLESS * 2)
    fresh.button("New chat").click()
    fresh.button("Undo").click()
    expect(fresh.reply).to_contain_text("Stopped")


def test_a_reload_before_a_retrys_first_word_replaces_nothing(fresh):
    for text in "ab":
        fresh.say(text)
    fresh.page.evaluate("void (window.fetch = () => new Promise(() => {}))")
    fresh.button("Retry").first.click()
    expect(said(fresh)).to_have_text(["a"])
    fresh.reload()
    expect(said(fresh)).to_have_text([*"ab"])


def test_a_double_click_deletes_one_chat_and_undo_has_its_running_reply(fresh):
    fresh.say("a")
    fresh.button("New chat").click()
    fresh.say("b")
    fresh.send(ENDLESS)
    expect(fresh.reply).to_contain_text(ENDLESS * 2)
    fresh.button("Delete the chat: b").click()
    expect(titles(fresh)).to_have_text(["a"])
    fresh.button("Delete the chat: a").dispatch_event("click", {"detail": 2})
    fresh.button("Undo").click()
    expect(said(fresh)).to_have_text(["b", ENDLESS])
    expect(titles(fresh)).to_have_text([*"ba"])


def test_a_chat_that_the_browser_has_refused_is_not_left_unasked(fresh):
    fresh.say("a")
    expect(titles(fresh)).to_have_count(1)
    fresh.page.evaluate("void (IDBObjectStore.prototype.put = () => { throw new Error('full') })")
    fresh.say("b")
    for name in ("New chat", "a"):
        with fresh.page.expect_event("dialog") as asked:
            fresh.button(name).dispatch_event("click")
        asked.value.dismiss()
        expect(said(fresh)).to_have_text([*"ab"])
    fresh.reload()  # and now it takes it
    fresh.button("New chat").click()
    expect(fresh.turns).to_have_count(0)
    fresh.button("a").click()
    expect(said(fresh)).to_have_text([*"ab"])


def test_a_chosen_model_is_seen_to_load_or_to_fail(browser, tmp_path):
    for name in ("one", "three", "two"):
        save(random_model("llama"), tmp_path / name)
    (tmp_path / "embedder").mkdir()
    write(tmp_path / "embedder", "bert")
    write_modules(tmp_path / "embedder", "mean_tokens")
    with launch(STOKER, f"--models-dir={tmp_path}") as server:
        chat = Chat(browser, server.wait_until_ready().url)
        menu, state = chat.page.locator("#model"), chat.page.locator("#model-state")
        expect(menu.locator("option")).to_have_text(["one", "three", "two"])
        expect(state).to_have_text("not loaded")
        menu.select_option("two")
        expect(state).to_have_text("loaded")
        assert server.json("/v1/models/two")["status"] == {"value": "loaded"}

        (tmp_path / "three/model.safetensors").unlink()
        menu.select_option("three")
        expect(chat.error).to_contain_text("could not be loaded: choose another")
        expect(state).to_have_text("failed to load")
        chat.page.context.close()
        assert chat.faults == []
