"""Tests the page at / against the in-process application."""

import pytest
from playwright.sync_api import expect

from llmserve.api.root_path import RootPathMiddleware
from llmserve.protocol.delta import Delta
from llmserve.routing.table import ReplicaState, RepositoryState, RoutingTable, build_routes
from tests.e2e.harness import eventually
from tests.unit.conftest import Api
from tests.unit.test_check import THINKER
from tests.unit.toys import ScriptedBackend, hermes, loaded, served, toy_card

MARKUP = "<img src=x>"
LONG_INTEGER = "1234567890123456789"
UNREACHABLE = "The server can't be reached."


@pytest.fixture
def api():
    return Api()


def say(page, text, label="Message"):
    page.get_by_label(label).fill(text)
    page.get_by_role("button", name="Send").click()


def set_option(page, name, text):
    page.locator("summary", has_text=name).click()
    page.get_by_label(name).fill(text)


def test_a_conversation_with_thinking_and_tool_calls(page, serve):
    api = Api(THINKER)
    calls = hermes(("weather", '{"city": "Paris"}'), ("weather", f'{{"city": {LONG_INTEGER}}}'))
    api.backend.replies = [
        f"Greet {MARKUP}</think>Hello",
        f"Look.</think>{calls}",
        "So.</think>Wet",
    ]
    page.goto(serve(api).url)
    set_option(page, "System prompt", "Be brief.")
    say(page, f"I am {MARKUP}")
    expect(page.locator("#summary")).to_contain_text("Complete")
    expect(page.locator(".thinking")).to_contain_text(f"Greet {MARKUP}")

    function = '{"name": "weather", "parameters": {"type": "object"}}'
    set_option(page, "Tools", f'[{{"type": "function", "function": {function}}}]')
    say(page, "Is it raining?")
    shown = ['weather {"city": "Paris"}', f'weather {{"city": {LONG_INTEGER}}}']
    expect(page.locator(".call")).to_have_text(shown)
    for result in "drizzle", "downpour":
        say(page, result, "Result of weather")
    expect(page.locator(".text")).to_have_text(["Hello", "Wet"])
    said = ["Be brief.", "I am", "Greet", "Hello", "raining", LONG_INTEGER, "drizzle", "downpour"]
    assert sorted(said, key=api.prompt.index) == said


def test_a_new_chat_forgets(page, serve, api):
    page.goto(serve(api).url)
    for text in "first", "second":
        page.get_by_text("New chat").click()
        expect(page.locator("#send")).to_be_enabled()
        page.get_by_label("Message").fill(text)
        page.get_by_label("Message").press("Enter")
        expect(page.locator("#turns > *")).to_have_text([text, "Hello"])
    assert "first" not in api.prompt


def test_a_lost_server_is_reported_and_found_again(page, serve, api):
    site = serve(api)
    page.goto(site.url)
    status = page.locator("#status")
    expect(status).to_have_text("Ready")
    for outage in site.frozen, site.stopped:
        with outage():
            expect(status).to_have_text(UNREACHABLE, timeout=10_000)
            expect(page.locator("#models td").nth(1)).to_have_text("unknown")
            expect(page.locator("#running")).to_have_text("–")  # noqa: RUF001
        expect(status).to_have_text("Ready")


def test_stop_works_with_an_empty_field(page, serve, api):
    api.backend.ending = Delta([])  # The reply never ends.
    page.goto(serve(api).url)
    say(page, "Go on.")
    expect(page.locator(".assistant")).to_have_text("Hello")
    page.get_by_label("Message").clear()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#summary")).to_have_text("Stopped.")
    eventually(lambda: 'outcome="disconnected"' in api.metrics.expose())


def test_a_long_integer_is_not_rounded(page, serve, api):
    api.backend.replies = [reply := f'{{"id": {LONG_INTEGER}}}']
    page.goto(serve(api).url)
    set_option(page, "JSON Schema", f'{{"properties": {{"id": {{"const": {LONG_INTEGER}}}}}}}')
    say(page, "Give the id.")
    expect(page.locator("#summary")).to_contain_text("Matches the schema")
    expect(page.locator(".assistant")).to_have_text(reply)


def test_a_refusal_is_readable_and_loses_nothing(page, serve, api):
    page.goto(serve(api).url)
    summary = page.locator("#summary")
    say(page, too_long := "word " * 500)
    expect(summary).to_contain_text("2048 tokens")
    assert "{" not in summary.inner_text()
    expect(page.get_by_label("Message")).to_have_value(too_long)

    for status, body, message in [
        (400, f'{{"error": {{"message": "No {MARKUP}."}}}}', f"No {MARKUP}."),
        (413, "<h1>Too large</h1>", "The server answered with status 413."),
        (502, "<h1>Bad gateway</h1>", UNREACHABLE),
    ]:
        page.route(
            "**/completions", lambda r, _, s=status, b=body: r.fulfill(status=s, body=b), times=1
        )
        say(page, "Hi")
        expect(summary).to_have_text(message)

    set_option(page, "Tools", "[")
    say(page, "Hi")
    expect(summary).to_contain_text("The text under Tools is not valid JSON.")
    page.get_by_label("Tools").clear()
    say(page, "Hi")
    expect(page.locator("#turns > *")).to_have_text(["Hi", "Hello"])
    assert "word" not in api.prompt


def test_only_chat_models_are_offered_and_a_phone_can_read_their_names(page, serve):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    api = Api(toy_card(names=[name]))
    embedder = served(ScriptedBackend(toy_card(names=["embedder"], embedding_size=3)))
    versions = loaded("chat", text=served(api.backend)) | loaded("embedder", text=embedder)
    replicas = [ReplicaState("replica", [], versions)]
    api.registry.table = build_routes(replicas, RepositoryState({}), RoutingTable(), 0)
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(serve(api).url)
    expect(page.locator("#models td:first-child")).to_have_text([name, "embedder"])
    expect(page.locator("#model option")).to_have_text([name])
    box = page.locator("#models td").first.bounding_box()
    assert box["width"] > 300
    assert box["height"] < 50
    assert page.locator("html").evaluate("html => html.scrollWidth") == 360


def test_chat_works_under_a_root_path_and_without_the_metrics(page, serve):
    api = Api(restricted={"metrics": ("x-secret", "s")})
    api.app.add_middleware(RootPathMiddleware, "/llm")
    site = serve(api)
    page.route(lambda url: "/llm/" not in url, lambda route: route.abort())
    page.goto(f"{site.url}/llm/")
    say(page, "Hi")
    expect(page.locator(".assistant")).to_have_text("Hello")
    expect(page.locator("#status")).to_have_text("Ready")
    with page.expect_popup() as opened:
        page.get_by_text("API reference").click()
    expect(opened.value).to_have_url(f"{site.url}/llm/docs")
