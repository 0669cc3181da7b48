"""Tests the API reference at /docs against the in-process application."""

from playwright.sync_api import expect

from llmserve.api.root_path import RootPathMiddleware
from tests.unit.conftest import Api


def test_a_request_is_tried_with_a_key_under_a_root_path(page, serve):
    api = Api(keys=["k"])
    api.backend.replies = ['<img src=x> {"a": [1]}']
    api.app.add_middleware(RootPathMiddleware, "/llm")
    page.route(lambda url: "/llm/" not in url, lambda route: route.abort())
    assert page.goto(f"{serve(api).url}/llm/docs").status == 200
    page.get_by_text("/v1/chat/completions").click()
    route = page.locator(".route[open]")
    expect(route).to_contain_text("temperature number (at least 0, at most 2)Makes sampling more")
    expect(route).to_contain_text(f"at most {2**63}")
    route.get_by_text('Fields for role "tool"').click()
    expect(route).to_contain_text("Identifies the call that this is the result of.")

    route.get_by_role("button", name="Send").click()
    expect(route.get_by_role("status")).to_contain_text("Status 401. Missing or incorrect API key.")
    page.get_by_label("API key").fill("k")
    page.get_by_label("API key").press("Enter")
    expect(route.get_by_label("Request body")).to_contain_text('"model": "toy"')
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text(r'"content": "<img src=x> {\"a\": [1]}",')


def test_a_link_opens_a_route_whose_reply_is_shown_as_sent(page, serve):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{serve(Api()).url}/redoc#POST/v1/responses")
    route = page.locator(".route[open]")
    body = '{"input": "Hi", "metadata": {"id": 1234567890123456789}}'
    route.get_by_label("Request body").fill(body)
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text('"id": 1234567890123456789')
    assert page.locator("html").evaluate("html => html.scrollWidth") == 360


def test_parameters_go_into_the_url(page, serve):
    page.goto(f"{serve(Api()).url}/docs")
    for name, label in ("GET/v1/models/{name}", "name"), ("GET/tokenizer_info", "model"):
        route = page.locator(f'[id="{name}"]')
        route.locator("summary").click()
        route.get_by_label(label).fill("a/b?c&d")
        route.get_by_role("button", name="Send").click()
        expect(route.get_by_role("status")).to_contain_text("a/b?c&d")
