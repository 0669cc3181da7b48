"""Tests the page at / against `llmserve serve`."""

import json
import re

from playwright.sync_api import expect

from tests.e2e.crowd import Crowd
from tests.e2e.harness import KEY, MODEL, Server, write_model

MARKUP = "<img src=x onerror=document.title=1>"
REPLY = json.dumps({"city": f"Paris {MARKUP}", "capital": True})


def test_the_page(page, tmp_path):
    names = ["m", MARKUP]
    write_model(
        tmp_path / "m", {"model": MODEL, "text": REPLY, "served_model_name": names}, "synthetic"
    )
    write_model(tmp_path / "broken", {"model": MODEL, "max_model_len": -1}, "synthetic")
    with Server("--model-repository", tmp_path) as server:
        requested = []
        page.on("request", lambda request: requested.append(request.url))

        assert page.goto(server.url).status == 401
        expect(page.locator("#status")).to_have_text("This server needs an API key.")
        for key, status in (("wrong", "That key was refused."), (KEY, "Ready")):
            expect(page.locator("#models tr")).to_have_count(0)
            page.get_by_label("API key").fill(key)
            page.get_by_text("Use key").click()
            expect(page.locator("#status")).to_have_text(status)
        expect(page.locator("#models td:nth-child(1)")).to_have_text([*names, "broken"])
        expect(page.locator("#models td:nth-child(2)")).to_have_text(
            ["ready", "ready", "unavailable"]
        )

        page.get_by_text("JSON Schema").click()
        page.get_by_role("button", name="Use the example").click()
        with Crowd(server, 8, repeat=True, max_tokens=200, ignore_eos=True):
            expect(page.locator("#running")).to_have_text("8")
            expect(page.locator("#between")).to_contain_text(" ms")
            expect(page.locator("#tokens")).to_have_text(re.compile(r"^\d\d\d$"))
            page.get_by_text("Send").click()
            expect(page.locator("#summary")).to_contain_text("Matches the schema")
            expect(page.locator(".assistant")).to_have_text(REPLY)

        page.get_by_label("JSON Schema").fill('{"type": "array"}')
        page.get_by_label("Message").fill("List its rivers.")
        page.get_by_text("Send").click()
        expect(page.locator("#summary")).to_contain_text("breaks the schema")
        assert page.title() == "llmserve"
        assert all(url.startswith(server.url) and KEY not in url for url in requested)
