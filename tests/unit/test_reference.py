"""Checks that /openapi.json describes every route and field, and gives nothing away."""

import tomllib
from pathlib import Path

import pytest

from tests.unit.conftest import Api
from tests.unit.toys import toy_card

TEXTS = "llmserve/api/reference.toml"


@pytest.fixture(scope="module")
def document():
    return Api().app.openapi()


def operations(document):
    for path, by_method in document["paths"].items():
        for method, operation in by_method.items():
            yield f"{method.upper()} {path}", operation


def bodies(document):
    """Yields each route that has a body, with the name of the body's class and its example."""
    for route, operation in operations(document):
        if content := operation.get("requestBody", {}).get("content", {}).get("application/json"):
            yield route, content["schema"]["$ref"].rpartition("/")[2], content.get("example")


def request_fields(document):
    """Yields the class, name and schema of each field but those that only tell a kind."""
    for schema in document["components"]["schemas"].values():
        if not schema["title"].endswith("ValidationError"):  # FastAPI adds these two for replies.
            for name, field in schema.get("properties", {}).items():
                if name not in ("type", "role"):
                    yield schema["title"], name, field


def test_every_route_is_described(document):
    missing = [f'"{route}" = "..."' for route, each in operations(document) if "tags" not in each]
    assert not missing, f"Add these under one of the [routes] of {TEXTS}:\n" + "\n".join(missing)


def test_every_body_has_an_example(document):
    missing = {f"{name} = '{{...}}'" for _, name, example in bodies(document) if example is None}
    assert not missing, f"Add these under [examples] in {TEXTS}:\n" + "\n".join(missing)


def test_every_field_is_described(document):
    missing = [
        f'[classes.{owner}] {name} = "..."'
        for owner, name, field in request_fields(document)
        if "description" not in field
    ]
    assert not missing, f"Add a sentence for each of these to {TEXTS}:\n" + "\n".join(missing)


def test_no_description_has_outlived_its_field(document):
    texts = tomllib.loads((Path(__file__).parents[2] / TEXTS).read_text("utf-8"))
    fields = {(owner, name) for owner, name, _ in request_fields(document)}
    stale = {(owner, name) for owner, own in texts["classes"].items() for name in own} - fields
    stale |= texts["fields"].keys() - {name for _, name in fields}
    assert not stale, f"Remove these from {TEXTS}."


def test_limits_have_json_schemas_keywords(document):
    choices = document["components"]["schemas"]["ChatBody"]["properties"]["n"]
    assert (choices["minimum"], choices["maximum"]) == (1, 128)


async def test_the_examples_work(api, document):
    examples = {name: (route.split()[1], example) for route, name, example in bodies(document)}
    for name in "Chat", "Completion", "Responses", "Messages", "Tokenize", "Detokenize":
        path, example = examples[f"{name}Body"]
        assert (await api.post(path, json=example | {"model": "toy"})).status_code == 200, name


async def test_the_reference_is_public_and_the_same_on_every_server(document):
    api = Api(toy_card(names=["unreleased"]), keys=["k"], admin_keys=["a"], store=None)
    assert (await api.get("/openapi.json")).json() == document
    docs, redoc = await api.get("/docs"), await api.get("/redoc")
    assert (docs.status_code, redoc.status_code, redoc.text) == (200, 200, docs.text)
    assert "unreleased" not in docs.text
    assert docs.headers["content-security-policy"].startswith("default-src 'none';")
