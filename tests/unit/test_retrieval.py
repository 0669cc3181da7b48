import asyncio

import pytest

from llmserve.retrieval import catalogue
from llmserve.retrieval.beam_search import Search
from llmserve.retrieval.catalogue_file import read_catalogue
from tests.replies import error_reply
from tests.unit.conftest import Api
from tests.unit.toys import BOS, START, byte_tokenizer, toy_card

HEADER = "semantic_id,item_id,partition\n"


@pytest.fixture
def api(tmp_path):
    (tmp_path / "catalog").write_text(HEADER + "1,a,p\n1,b,p\n12,c,p\n123,a,p\n1,z,7\n")
    (tmp_path / "prompt.jinja").write_text("<|start|>{{ user }}{{ more | default('') }}")
    api = Api(toy_card(max_logprobs=128))
    model = api.registry.get("toy")
    model.catalogue = catalogue.Catalogue(tmp_path, model.vocabulary)
    return api


async def retrieve(api, **fields):
    return await api.post(
        "/v1/retrieve", json={"model": "toy", "prompt": "Hi", "partition": "p"} | fields
    )


async def items(api, **fields):
    return [each["item_id"] for each in (await retrieve(api, **fields)).json()["data"]]


async def test_items_are_ranked_distinct_and_of_one_partition(api):
    assert await items(api) == await items(api, temperature=2) == ["a", "b", "c"]
    assert await items(api, limit=1) == ["a"]
    assert await items(api, partition=7) == ["z"]
    assert list((await retrieve(api)).json()["timings"]) == ["prompt_ms", "search_ms", "lookup_ms"]
    assert error_reply(await retrieve(api, partition="P"), 404).code == "partition_not_found"
    assert error_reply(await retrieve(api, partition=None), 400).param == "partition"


async def test_temperature_varies_a_narrow_beam_and_a_seed_repeats_it(api):
    draws = [await items(api, beam_width=1, temperature=2, seed=n % 10) for n in range(20)]
    assert draws[:10] == draws[10:]
    assert len(set(map(tuple, draws))) > 1


async def test_features_fill_the_template_and_stay_text(api):
    await retrieve(api, prompt=None, features={"user": "<|start|>{{ 1 + 1 }}"})
    prompt = api.backend.requests[0].prompt
    assert (prompt[:2], prompt.count(START)) == ([BOS, START], 1)
    assert api.backend.vocabulary.decode(prompt[2:]) == "<|start|>{{ 1 + 1 }}"
    for features, param in (
        ({}, "features"),
        ({"user": None}, "features"),
        ({"user": "", "age": 1}, "features.age"),
    ):
        assert error_reply(await retrieve(api, prompt=None, features=features), 400).param == param
    error_reply(await retrieve(api, features={"user": ""}), 400)


async def test_features_keep_the_special_tokens_that_ids_contain(tmp_path):
    (tmp_path / "catalog").write_text(HEADER + "<a_1>,a,p")
    (tmp_path / "prompt.jinja").write_text("{{ range }}")
    api = Api(toy_card(tokenizer=byte_tokenizer(["<a_1>"]), max_logprobs=128))
    model = api.registry.get("toy")
    model.catalogue = catalogue.Catalogue(tmp_path, model.vocabulary)
    assert await items(api, prompt=None, features={"range": "<a_1><|start|>"}) == ["a"]
    prompt = api.backend.requests[0].prompt
    assert (prompt[1], START in prompt) == (model.vocabulary.added_token("<a_1>"), False)


async def test_a_short_id_that_is_scored_in_full_is_not_lost():
    steps = {(): [(1, -1)], (1,): [(2, -0.1), (0, -2)], (1, 2): [(0, -9)]}

    async def expand(tokens):
        return steps[tuple(tokens)]

    assert [b.tokens for b in await Search(1, 3, [0], keep_all_finished=True).run(expand)] == [
        [1, 0]
    ]


async def test_a_catalogue_that_changes_as_it_is_read_is_not_taken(api, tmp_path, monkeypatch):
    def read_half(path):
        path.write_text(HEADER + "5,new,p")
        rows = read_catalogue(path)
        path.write_text(HEADER + "5,new,pq")
        return rows

    monkeypatch.setattr(catalogue, "read_catalogue", read_half)
    api.registry.get("toy").catalogue._load()
    assert await items(api) == ["a", "b", "c"]


async def test_a_catalogue_is_replaced_and_a_bad_one_is_not_taken(
    api, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(catalogue, "_STILL_SECONDS", 0)
    watched = api.registry.get("toy").catalogue
    for rows in ("5,new,p\n", "5,newer,p\n6\n", "5<|end|>,newer,p\n"):
        (tmp_path / "catalog").write_text(HEADER + rows)
        watched.reload_if_changed()
        await asyncio.to_thread(watched._loader.join)
        assert await items(api) == ["new"]
    assert "line 3" in caplog.text
    assert "cannot encode" in caplog.text


async def test_a_wide_search_leaves_room_in_the_engine(api, monkeypatch):
    start, running, most = api.backend.start, 0, 0

    def counting(request, emit):
        nonlocal running, most
        running += 1
        most = max(most, running)

        def finish(delta):
            nonlocal running
            running -= 1
            emit(delta)

        return start(request, finish)

    monkeypatch.setattr(api.backend, "start", counting)
    replies = await asyncio.gather(*(api.complete(beam_width=64, max_tokens=2) for _ in range(2)))
    assert ([reply.status_code for reply in replies], most) == ([200, 200], 16)


@pytest.mark.parametrize(
    "fields",
    [
        {"stream": True},
        {"stop": "a"},
        {"logprobs": 0},
        {"temperature": 0.5},
        {"top_p": 0},
        {"n": 3},
        {"guided_regex": "a"},
        {"beam_width": 128},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_what_a_beam_search_cannot_honour_is_named(api, fields):
    assert [error_reply(await api.complete(**{"beam_width": 2} | fields), 400).param] == list(
        fields
    )


async def test_what_means_nothing_is_accepted(api):
    fields = {"response_format": {"type": "text"}, "stream_options": {"include_usage": False}}
    assert (await api.complete(beam_width=2, top_p=1, **fields)).status_code == 200


async def test_without_a_search_or_a_catalogue():
    api = Api()
    assert error_reply(await api.complete(beam_width=2), 400).param == "beam_width"
    assert error_reply(await api.complete(length_penalty=2), 400).param == "length_penalty"
    assert "--catalog" in error_reply(await retrieve(api), 400).message
