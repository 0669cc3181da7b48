import pytest

from tests.replies import completion_chunks, completion_reply, error_reply
from tests.unit.conftest import Api
from tests.unit.toys import BOS, toy_card


async def test_a_completion_has_one_bos_and_sixteen_tokens_by_default(api):
    api.backend.replies = ["x" * 20]
    choice = completion_reply(await api.complete()).choices[0]
    assert (api.prompt, choice.text, choice.finish_reason) == ("<s>Hi", "x" * 16, "length")


async def test_the_default_limit_shrinks_to_fit_the_context():
    api = Api(toy_card(context_length=5))
    assert completion_reply(await api.complete()).choices[0].text == "He"


@pytest.mark.parametrize(
    ("prompt", "sent"),
    [
        ("", [[BOS]]),
        ([1, 2], [[1, 2]]),
        ([[1], [2]], [[1], [2]]),
        (["ab", ""], [[BOS, 257], [BOS]]),
    ],
)
async def test_every_form_of_prompt(api, prompt, sent):
    reply = completion_reply(await api.complete(prompt=prompt, n=2))
    assert [request.prompt for request in api.backend.requests] == [p for p in sent for _ in "12"]
    assert [choice.index for choice in reply.choices] == list(range(2 * len(sent)))
    assert reply.usage.prompt_tokens == sum(map(len, sent))


@pytest.mark.parametrize(("limit", "text"), [(1, "HiH"), (0, "Hi")])
async def test_echo_scores_the_prompt_too(api, limit, text):
    body = (await api.complete(echo=True, logprobs=1, max_tokens=limit)).json()
    (choice,) = body["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, "length")
    assert choice["logprobs"]["token_logprobs"] == [None, -1, -1, -0.5][: 3 + limit]
    assert choice["logprobs"]["top_logprobs"][:2] == [None, {"H": -1}]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2][: 3 + limit]
    assert body["usage"]["completion_tokens"] == limit


@pytest.mark.parametrize("prompt", ["Hi", "<s>Hi<|end|>"])
async def test_echo_repeats_the_prompt_as_it_was_given(api, prompt):
    assert (
        completion_reply(await api.complete(prompt=prompt, echo=True)).choices[0].text
        == f"{prompt}Hello"
    )


async def test_a_stream_adds_up_to_the_whole_reply(api):
    api.backend.replies = ["aé!"]
    whole = completion_reply(await api.complete(logprobs=1))
    options = {"include_usage": True}
    *chunks, last = completion_chunks(
        await api.complete(logprobs=1, stream=True, stream_options=options)
    )
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == whole.choices[0].text == "aé!"
    offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
    assert offsets == whole.choices[0].logprobs.text_offset == [0, 1, 2, 2]
    assert [choice["finish_reason"] for choice in choices] == [None] * 4 + ["stop"]
    assert not any("usage" in chunk for chunk in chunks)  # Here the schema allows no null.
    assert last["usage"] == whole.usage.model_dump(exclude_none=True)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt[0]"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [261]}, "prompt"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 2}, "best_of"),
    ],
)
async def test_bad_input_is_named(api, fields, param):
    assert error_reply(await api.complete(**fields), 400).param == param
