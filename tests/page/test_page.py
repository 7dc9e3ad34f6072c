"""The chat page in headless Chromium, on a server with a key and a root path."""

import base64
import re

import pytest
from playwright.sync_api import expect

from tests.page.chat import ENDLESS, KEY, ROOT, Chat, echo_server

pytestmark = pytest.mark.slow

MARKUP = (
    "<script>window.ran = 1</script><img src=beacon onerror='window.ran = 1'>"
    "<a href='javascript:window.ran = 1'>a</a> [b](javascript:window.ran=1) &lt; é🚂"
)
# Each text, and the HTML of the nodes that it must become.
MARKDOWN = {
    "a\nb\n\nc": "<p>a\nb</p><p>c</p>",
    "**a *b* c** _d_ ~~e~~": "<p><strong>a <em>b</em> c</strong> <em>d</em> <del>e</del></p>",
    "***a***": "<p><strong><em>a</em></strong></p>",
    "`*a*` ``b`c``": "<p><code>*a*</code> <code>b`c</code></p>",
    r"a_b_c __init__ 2*3*4 a * b \*c\* \d": r"<p>a_b_c __init__ 2*3*4 a * b *c* \d</p>",
    "a\n===\n## b ##\n• c<br>d": "<h2>a</h2><h3>b</h3><ul><li><p>c<br>d</p></li></ul>",
    "$5 and $10, $a/$b": "<p>$5 and $10, $a/$b</p>",
    "**open `too": "<p>**open `too</p>",
    "# a\n---\n> b\n> > c": (
        "<h2>a</h2><hr><blockquote><p>b</p><blockquote><p>c</p></blockquote></blockquote>"
    ),
    "3. a\n   - b\n\n7. c\nd": (
        '<ol><li value="3"><p>a</p><ul><li><p>b</p></li></ul></li>'
        '<li value="7"><p>c</p></li></ol><p>d</p>'
    ),
    "|a|b|\n|-|:-:|\n|`c|c`|d\\|e|": (
        '<div class="table"><table><tr><th>a</th><th class="center">b</th></tr>'
        '<tr><td><code>c|c</code></td><td class="center">d|e</td></tr></table></div>'
    ),
    "(http://a.invalid/b_c.)": (
        '<p>(<a href="http://a.invalid/b_c" title="http://a.invalid/b_c" target="_blank" '
        'rel="noreferrer">http://a.invalid/b_c</a>.)</p>'
    ),
    "![a](http://a.invalid/b_(c))": (
        '<p><a href="http://a.invalid/b_(c)" title="http://a.invalid/b_(c)" target="_blank" '
        'rel="noreferrer">a</a></p>'
    ),
}
GIF = "R0lGODlhAQABAIAAAP8AAAAAACwAAAAAAQABAAACAkQBADs="  # one red pixel
HAND_OVER = """([bytes, type]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "<i>name", { type }));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer: data }));
    document.dispatchEvent(new ClipboardEvent("paste", { clipboardData: data }));
}"""
RENDER = """async ([texts, property]) => {
    const { markdown } = await import(new URL("page/markdown.js", location));
    return texts.map((text) => markdown(text).map((node) => node[property]).join(""));
}"""


def test_a_conversation_is_sent_whole_and_survives_a_reload(chat):
    chat.say("one")
    body = chat.say("two")
    roles = [(message["role"], message["content"]) for message in body["messages"]]
    assert roles == [("user", "one"), ("assistant", "one"), ("user", "two")]
    chat.page.reload()
    expect(chat.turns).to_contain_text(["one", "one", "two", "two"])
    expect(chat.reply.locator("footer")).to_contain_text("4 tokens")
    expect(chat.page.get_by_label("Model")).to_have_text("<b>echo")


def test_markup_stays_text(chat):
    chat.say(f"{MARKUP}</think>{MARKUP}\n```<i>\n{MARKUP}\n```")
    assert chat.turns.first.text_content().count(MARKUP) == 3
    assert chat.reply.text_content().count(MARKUP) == 3
    assert chat.page.locator("#turns :is(script, img, a, i)").count() == 0
    assert chat.page.evaluate("window.ran") is None


def test_the_browser_would_refuse_to_parse_html(chat):
    attempt = "() => { try { document.createElement('p').innerHTML = 'a' } catch { return true } }"
    with chat.page.expect_console_message(lambda message: "TrustedHTML" in message.text):
        assert chat.page.evaluate(attempt)
    chat.faults.clear()


def test_markdown(chat):
    made = chat.page.evaluate(RENDER, [list(MARKDOWN), "outerHTML"])
    assert [html.replace(' dir="auto"', "") for html in made] == list(MARKDOWN.values())


def test_markdown_loses_no_letter_wherever_it_is_cut(chat):
    whole = "\n".join(text for text in MARKDOWN if "http" not in text).replace("<br>", " ")
    texts = [whole[:end] for end in range(len(whole))]
    texts += [f"{mark * 5000}a" for mark in ("> ", "- ", "*", "`a", "**a ", "[", "|-\n", " ")]
    texts += [f"$${mark * 900}a$$" for mark in "{^_}&"]
    for text, shown in zip(texts, chat.page.evaluate(RENDER, [texts, "textContent"]), strict=True):
        assert re.findall("[a-z]", shown) == re.findall("[a-z]", text)


def test_maths_tasks_and_a_sample_of_markdown(chat):
    formula = r"x_1^2 = \frac{-b}{\sqrt{2a}} \cdot \boxed{\text{so it} \odd}"
    texts = [f"So ${formula}$.", rf"\({formula}\)", f"$$\n{formula}\n$$", f"\\[\n{formula}\n\\]"]
    shown = chat.page.evaluate(RENDER, [texts, "textContent"])
    assert {each.removeprefix("So ").rstrip(".") for each in shown} == {
        "x12=\u2212b2a⋅so\xa0it\\odd"
    }
    matrix = r"$$\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}$$"
    sample = "```markdown\n```sh\nls\n```\n```"
    chat.say(f"{texts[0]}\n\n{matrix}\n\n- [x] done\n- [ ] not\n\n{sample}\nafter")
    above, below = (each.bounding_box() for each in chat.reply.locator("mfrac > *").all())
    assert above["y"] + above["height"] <= below["y"]
    expect(chat.reply.locator("mtr")).to_have_text(["12", "34"])
    assert [x.is_checked() for x in chat.reply.get_by_role("checkbox").all()] == [True, False]
    assert chat.reply.locator("pre").text_content() == "```sh\nls\n```"


def test_the_answer_is_followed_while_typing_until_one_scrolls_away(chat):
    gap = "scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight"
    chat.say("line\n" * 60)
    chat.send(ENDLESS)
    for lines in (9, 2, 7):
        chat.draft.fill("typing\n" * lines)
    expect(chat.reply).to_contain_text(ENDLESS * (chat.reply.text_content().count(ENDLESS) + 40))
    assert chat.page.evaluate(gap) < 24
    chat.page.evaluate("scroller.scrollTop = 100")
    expect(chat.reply).to_contain_text(ENDLESS * (chat.reply.text_content().count(ENDLESS) + 9))
    assert chat.page.evaluate("scroller.scrollTop") == 100


def test_code_is_copied_as_written(chat):
    code = "def f(*a, **b):\n\n    return '```'"
    chat.say(f"1. Run:\n   ```py\n   {code.replace(chr(10), chr(10) + '   ')}\n   ```\n2. Done")
    assert chat.reply.locator("li pre").text_content() == code
    chat.button("Copy").first.click()
    expect(chat.button("Copied")).to_be_visible()
    assert chat.page.evaluate("navigator.clipboard.readText()") == code


def test_reasoning_is_folded_away_and_not_sent_back(chat):
    chat.say("let me see</think>it is 4")
    expect(chat.reply.get_by_text("it is 4")).to_be_visible()
    expect(chat.reply.get_by_text("let me see")).to_be_hidden()
    chat.reply.get_by_text("Reasoning").press("Enter")
    expect(chat.reply.get_by_text("let me see")).to_be_visible()
    assert chat.say("why?")["messages"][1] == {"role": "assistant", "content": "it is 4"}


@pytest.mark.parametrize("way", ["Escape", "Stop", "New chat"])
def test_stopping_aborts_the_request(chat, echo, way):
    chat.send(ENDLESS)
    expect(chat.reply).to_contain_text(ENDLESS * 2)
    if way == "Escape":
        chat.page.keyboard.press(way)
    else:
        chat.button(way).click()
    expect(chat.button("Send")).to_be_visible()
    echo.wait_for_load(0, 0)
    expect(chat.error).to_be_hidden()
    if way == "New chat":
        assert len(chat.say("afresh")["messages"]) == 1
    else:
        expect(chat.reply).to_contain_text(re.compile(f"{ENDLESS}.*Stopped"))


def test_the_plots_follow_the_server(chat, echo):
    body = {"prompt": "a", "max_tokens": 90_000}
    link = echo.send("/v1/completions", body, headers={"x-api-key": KEY})
    expect(chat.page.get_by_text("1 running")).to_be_visible()
    rate, queue, cache = chat.page.locator(".plot b").all()
    expect(rate).to_have_text(re.compile(r"^[1-9]"))
    expect(cache).to_have_text(re.compile(r"[1-9].*%"))
    expect(queue).to_have_text("0")
    link.close()
    expect(chat.page.locator(".plot .line").first).to_have_attribute("d", re.compile("L"))


def test_the_keyboard_is_enough(chat):
    keys = chat.page.keyboard
    expect(chat.draft).to_be_focused()
    for key in ("Enter", "a", "Shift+Enter", "b", "Enter"):
        keys.press(key)
    expect(chat.reply.locator("footer")).to_be_visible()
    assert chat.turns.count() == 2
    assert chat.turns.first.text_content() == "a\nb"
    expect(chat.draft).to_be_focused()
    for control in (chat.button("Send"), chat.page.get_by_label("System prompt")):
        keys.press("Tab")
        expect(control).to_be_focused()


def test_settings_reach_the_server_and_a_refusal_loses_nothing(chat):
    assert chat.say("plain").keys() == {"model", "messages", "stream", "stream_options"}
    settings = {"System prompt": "Be brief.", "Temperature": "0", "Max tokens": "2", "Top p": "0"}
    for label, value in settings.items():
        chat.page.get_by_label(label).fill(value)
    chat.say("hello")
    expect(chat.error).to_contain_text("In the settings, Top p must")
    expect(chat.draft).to_have_value("hello")
    assert chat.turns.count() == 2

    chat.page.get_by_label("Top p").fill("7")
    chat.draft.press("Enter")
    expect(chat.page.get_by_label("Top p")).to_be_focused()

    chat.page.get_by_label("Top p").fill("0.5")
    body = chat.say("hello")
    assert (body["temperature"], body["top_p"]) == (0, 0.5)
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    expect(chat.reply).to_contain_text("heReached the token limit")
    expect(chat.error).to_be_hidden()
    for label in settings:
        chat.page.get_by_label(label).fill("")


def test_pictures_are_sent_and_come_back_if_refused(chat):
    data, waiting = base64.b64decode(GIF), chat.button("Remove picture")
    expect(chat.button("Add pictures")).to_be_hidden()
    chat.page.evaluate(HAND_OVER, [list(data), "image/gif"])
    expect(chat.error).to_have_text("This model takes no pictures.")
    chat.offer_pictures()
    chat.page.evaluate(HAND_OVER, [list(data), "text/plain"])
    expect(chat.error).to_have_text("<i>name is not a picture.")
    chat.page.evaluate(HAND_OVER, [list(data), "image/gif"])
    with chat.page.expect_file_chooser() as chooser:
        chat.button("Add pictures").click()
    chooser.value.set_files({"name": "a.gif", "mimeType": "image/gif", "buffer": data})
    expect(waiting).to_have_count(3)
    waiting.first.click()

    [message] = chat.say("what?")["messages"]  # the parrot cannot see
    picture = {"type": "image_url", "image_url": {"url": f"data:image/gif;base64,{GIF}"}}
    assert message["content"] == [picture, picture, {"type": "text", "text": "what?"}]
    expect(chat.error).to_contain_text("takes no pictures: remove them")
    expect(waiting).to_have_count(2)

    stream = 'data: {"choices": [{"delta": {"content": "red"}}]}\n\ndata: [DONE]\n\n'
    chat.page.route("**/chat/completions", lambda route: route.fulfill(body=stream), times=1)
    chat.say("")
    expect(chat.turns.get_by_role("img").last).to_have_js_property("naturalWidth", 1)
    expect(waiting).to_have_count(0)


def test_a_phone_is_asked_for_the_key_and_fits_everything(browser, echo):
    phone = {"viewport": {"width": 320, "height": 600}, "is_mobile": True, "has_touch": True}
    chat = Chat(browser, echo.url + ROOT, color_scheme="dark", **phone)
    chat.give_key("wrong")
    expect(chat.page.get_by_text("did not accept")).to_be_visible()
    chat.button("Cancel").click()
    expect(chat.error).to_contain_text("API key")
    chat.send(f"{'w' * 60}\n```\n{'w' * 60}\n```")
    chat.give_key(KEY)
    expect(chat.reply.locator("footer")).to_be_visible()
    widths = "[document.documentElement, scroller].map((each) => each.scrollWidth)"
    assert chat.page.evaluate(widths) == [320, 320]
    expect(chat.page.get_by_label("Seed")).to_be_hidden()
    chat.button("Settings").click()
    expect(chat.page.get_by_label("Seed")).to_be_visible()
    assert chat.faults == []
    chat.page.close()


@pytest.mark.parametrize(("end", "message"), [("terminate", "shut"), ("kill", "connection")])
def test_a_server_that_goes_away_leaves_the_reply_so_far(browser, tmp_path, end, message):
    with echo_server(tmp_path) as server:
        chat = Chat(browser, server.url)
        chat.send(ENDLESS)
        expect(chat.reply).to_contain_text(ENDLESS)
        getattr(server.process, end)()
        expect(chat.error).to_contain_text(message)
        expect(chat.reply).to_contain_text(re.compile(f"{ENDLESS}.*Cut short"))
        server.process.wait()
    chat.say("anyone?")
    expect(chat.error).to_contain_text("does not answer")
    expect(chat.draft).to_have_value("anyone?")
    expect(chat.page.get_by_text("no answer")).to_be_visible()
    chat.page.close()
