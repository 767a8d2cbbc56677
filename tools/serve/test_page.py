"""The web page in headless Chromium, against a real server."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import Server, synthesise
from scripted import scripted

KEY = "open sesame"
MARKUP = "<img src=x onerror=alert(1)> [bad](javascript:alert(2)) ![pic](http://127.0.0.1:9/p.png)"
ANSWER = f"I ponder.</think>A **bold** claim. {MARKUP}\n\n```py\nprint(1 < 2)\n```\n\n| h |\n|---|\n| cell |"


@pytest.fixture(scope="module")
def browser():
    # The browser itself must reach nothing but loopback either.
    rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[rules])


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page, errors = context.new_page(), []
        expect.set_options(timeout=60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
        yield page
        assert not errors


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    home = tmp_path_factory.mktemp("talker")
    model = scripted("glm5", home, ANSWER)
    with Server(model, home, "--threads", "1", "--context", "2048", "--api-key", KEY) as server:
        yield server


def enter(page, server):
    page.goto(server.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text("glm5")


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def await_answers(page, count):
    expect(page.get_by_role("button", name="Retry")).to_have_count(count)


def test_an_answer_is_markdown_and_nothing_in_it_runs_or_loads(page, talker):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    enter(page, talker)
    say(page, "<script>alert(3)</script>")
    expect(page.locator("td")).to_have_text("cell")
    expect(page.locator(".markdown strong")).to_have_text("bold")
    expect(page.locator("pre")).to_have_text("print(1 < 2)")
    expect(page.locator(".markdown")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator(".user .text")).to_have_text("<script>alert(3)</script>")
    assert page.locator("#messages :is(img, script, a[href^=javascript])").count() == 0
    assert all(url.startswith(talker.url + "/") for url in asked)

    expect(page.get_by_text("I ponder.")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).press("Enter")
    expect(page.get_by_text("I ponder.")).to_be_visible()


def test_conversations_are_kept_and_editing_an_earlier_turn_loses_nothing(page, talker):
    enter(page, talker)
    say(page, "one")
    await_answers(page, 1)
    say(page, "two")
    await_answers(page, 2)
    page.reload()
    expect(page.locator("td")).to_have_text(["cell", "cell"])

    with page.expect_request("**/completions") as retried:
        page.get_by_role("button", name="Retry").last.click()
    assert [m["content"] for m in retried.value.post_data_json["messages"]][::2] == ["one", "two"]
    await_answers(page, 2)
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("three")
    page.keyboard.press("Enter")
    await_answers(page, 1)
    expect(page.locator("#conversations button:first-child")).to_have_text(["three", "one"])

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete three").click()
    page.get_by_role("button", name="one", exact=True).click()
    await_answers(page, 2)
    expect(page.locator("#conversations li")).to_have_count(1)


def test_a_message_that_is_refused_comes_back_with_the_reason(page, talker):
    enter(page, talker)
    say(page, "x" * 3000)
    expect(page.get_by_role("alert")).to_contain_text("too long")
    expect(page.get_by_label("Message", exact=True)).to_have_value("x" * 3000)
    expect(page.locator("article")).to_have_count(0)


def test_only_the_files_of_the_page_need_no_key(talker):
    with talker.send("/").getresponse() as response:
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert talker.fetch("/page/main.js")[0] == 200
    assert talker.fetch("/page/state")[0] == talker.fetch("/page/markdown", {"text": "a"})[0] == 401
    key = {"x-api-key": KEY}
    assert talker.fetch("/page/other.js", **key)[0] == 404
    assert talker.fetch("/page/markdown", {"text": "a" * 300_000}, **key)[0] == 413
    assert json.loads(talker.fetch("/page/markdown", {"text": "a"}, **key)[1]) == [["p", ""], "a", None]


def test_stop_keeps_what_was_said_and_a_phone_shows_the_engine(page, tmp_path):
    model = synthesise("deepseek_v4", tmp_path, max_position_embeddings=1 << 18)
    with Server(model, tmp_path, "--threads", "1", "--temperature", "0", "--think", "off") as server:
        page.set_viewport_size({"width": 375, "height": 700})
        endless = {"ignore_eos": True}
        page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | endless))
        page.goto(server.url)
        say(page, "Hi")
        expect(page.locator(".markdown")).not_to_be_empty()
        page.keyboard.press("Escape")
        expect(page.get_by_text("stopped")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375

        page.get_by_role("button", name="Engine").click()
        expect(page.locator("#hits")).to_have_text("RAM 100%")
        expect(page.locator("#held")).to_have_text("RAM 100%")
        assert float(page.locator("#rate").inner_text()) > 0
        page.reload()
        expect(page.get_by_text("stopped")).to_be_visible()
        assert server.metric("requests_cancelled_total") == 1


def test_the_page_may_call_its_own_server_under_any_name(tmp_path):
    # The system takes this for 127.0.0.1, and the server for an address that other machines can reach.
    with Server(synthesise("llama", tmp_path), tmp_path, "--host", "127.1", "--api-key", KEY) as server:
        headers = {"Host": "box:8080", "x-api-key": KEY}
        for origin, status in (("http://box:8080", 200), ("http://box:81", 403), ("http://other:8080", 403)):
            assert server.fetch("/page/markdown", {"text": ""}, Origin=origin, **headers)[0] == status
