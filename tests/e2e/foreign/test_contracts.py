"""Tests what must hold for every backend contract, and then each backend's own quirks."""

import json

import httpx
import pytest

from tests.e2e.harness import chat_body, eventually
from tests.replies import (
    chat_chunks,
    chat_reply,
    completion_reply,
    error_object,
    error_reply,
    response_reply,
    sse_data,
    streamed_text,
)
from tests.standins.layout import BOS
from tests.unit.toys import json_schema

VLLM = ["vllm_24.12", "vllm_25.09", "vllm", "vllm_guidance"]
BY_IDS = ["ensemble", "core_0.19"]
PIPELINES = ["direct_ensemble", "tensorrt_llm_bls", "chunked_bls"]
LLM_API = ["llm_api", "llm_api_26.07"]
ENGINES = [*VLLM, *BY_IDS, *PIPELINES, *LLM_API]
EVERY = [*ENGINES, "custom"]
GUIDED = ["vllm_25.09", "vllm", "vllm_guidance", "ensemble", *PIPELINES]
STREAMING = [*VLLM, *BY_IDS, "tensorrt_llm_bls", "llm_api"]

AWKWARD = "two words 鱻 🦜 end"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


def ask_to_say(server, model, text, **fields):
    return chat_reply(server.chat(f"say:{text}", model=model, **fields))


def test_text_models_are_listed_and_their_parts_are_not(server):
    listed = {model.id: model.capabilities for model in server.openai.models.list()}
    adapters = {"poet", "missing", "legal", "pirate", "bard"}
    assert listed.keys() == {*EVERY, *adapters, "gpt-4o", "vllm_embedder"}
    assert {name for name in EVERY if "guided_decoding" in listed[name]} == set(GUIDED)
    assert [name for name in listed if "strict" in listed[name]] == ["vllm_guidance"]
    assert "vllm_25.09: its grammar_backend is not guidance after all" in server.output
    assert ask_to_say(server, "tensorrt_llm", "still callable").choices[0].finish_reason == "stop"
    assert "takes tensors" in error_reply(server.chat(model="preprocessing"), 400).message
    assert "the input 'speaker'" in error_reply(server.chat(model="demanding"), 503).message


@pytest.mark.parametrize("model", EVERY)
def test_a_reply_is_whole_streamed_or_not(server, model):
    reply = ask_to_say(server, model, AWKWARD)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (AWKWARD, "stop")
    assert reply.usage.completion_tokens - len(AWKWARD.encode()) in (
        0,
        1,
    )  # The end token may count.
    chunks = chat_chunks(server.chat(f"say:{AWKWARD}", model=model, stream=True))
    assert streamed_text(chunks) == AWKWARD
    assert (len(chunks) > 5) == (model in STREAMING)
    body = {"model": model, "input": f"say:{AWKWARD}"}
    assert response_reply(server.http.post("/v1/responses", json=body)).output_text == AWKWARD


@pytest.mark.parametrize("model", EVERY)
def test_limits_and_stop_strings(server, model):
    cut = ask_to_say(server, model, "abcdef", max_tokens=4)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("abcd", "length")
    assert cut.usage.completion_tokens == 4
    stopped = ask_to_say(server, model, "abENDcd", stop="END").choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("ab", "stop")
    assert ask_to_say(server, model, "a.bbbbbbbb", stop=".").usage.completion_tokens == 2


@pytest.mark.parametrize("model", ENGINES)
def test_the_prompt_has_one_bos_and_usage_counts_it(server, journal, model):
    reply = ask_to_say(server, model, "a")
    assert (journal.last["prompt"].count(BOS), journal.last["prompt"][0]) == (1, BOS)
    assert reply.usage.prompt_tokens == len(journal.last["prompt"])
    for prompt in ("ab", "<s>ab", [BOS, 103, 104]):
        completion_reply(
            server.http.post("/v1/completions", json={"model": model, "prompt": prompt})
        )
        assert journal.last["prompt"] == [BOS, 103, 104]


@pytest.mark.parametrize("model", ENGINES)
def test_sampling_samples_and_a_seed_repeats_it(server, model):
    def dice(**fields):
        return [
            choice.message.content for choice in ask_to_say(server, model, "dice", **fields).choices
        ]

    assert len(set(dice(n=3, temperature=0.7))) == 3
    assert dice(temperature=0) == dice(top_p=0) == ["0"]
    if model == "llm_api_26.07":  # Its sampler would ignore the seed.
        assert error_reply(server.chat(model=model, seed=5), 400).param == "seed"
    else:
        assert dice(n=2, seed=5) == dice(seed=5) + dice(seed=6) != dice(seed=5) * 2


@pytest.mark.parametrize("model", sorted(set(ENGINES) - {"tensorrt_llm_bls", "chunked_bls"}))
def test_a_client_that_leaves_stops_the_engine(server, journal, model):
    with (
        pytest.raises(httpx.ReadTimeout),
        server.http.stream(
            "POST", "/v1/chat/completions", json=chat_body("say:forever", model=model), timeout=0.5
        ),
    ):
        pass
    assert eventually(lambda: journal.having("cancelled"), 5)


@pytest.mark.parametrize("model", ENGINES)
def test_a_failure_is_an_error_without_the_traceback(server, model):
    response = server.chat("say:fail", model=model, stream=True)
    if model in STREAMING:
        error = error_object(json.loads(sse_data(response)[-1]))
    else:
        error = error_reply(response, 500)
    assert (error.code, "secret" in response.text) == ("generation_failed", False)


@pytest.mark.parametrize("model", EVERY)
def test_a_constraint_is_enforced_or_refused(server, model):
    response = server.chat("say:no", model=model, guided_choice=["a+(b)", "c"])
    if model == "vllm_guidance":  # The stand-in does not read grammars, so verification objects.
        error_reply(response, 422)
    elif model in GUIDED:
        assert chat_reply(response).choices[0].message.content == "a+(b)"
    else:
        assert error_reply(response, 400).param == "guided_choice"


@pytest.mark.parametrize("model", GUIDED)
def test_a_schema_reaches_the_engine_and_is_verified(server, journal, model):
    city_format = json_schema(CITY, strict=True)
    ask_to_say(server, model, '{"city": "Oslo"}', response_format=city_format)
    assert "city" in json.dumps([journal.last.get("settings"), journal.last.get("inputs")])
    error_reply(server.chat('say:{"city": 1}', model=model, response_format=city_format), 422)


@pytest.mark.parametrize("model", EVERY)
def test_tools(server, model):
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    is_mistral = model in ("vllm_24.12", "llm_api_26.07")
    own = f"CALLS [{call}]" if is_mistral else f"<tool_call>\n{call}\n</tool_call>"
    response = server.chat(f"say:{own}", model=model, tools=[WEATHER])
    if model == "llm_api_26.07":  # It would hide the special token that marks the call.
        assert error_reply(response, 400).param == "tools"
        return
    forced = own if model == "vllm_guidance" else f"[{call}]"
    required = server.chat(f"say:{forced}", model=model, tools=[WEATHER], tool_choice="required")
    if model not in GUIDED:
        assert error_reply(required, 400).param == "tool_choice"
    for reply in (response, required) if model in GUIDED else (response,):
        (made,) = chat_reply(reply).choices[0].message.tool_calls
        assert (made.function.name, made.function.arguments) == ("weather", '{"city": "Oslo"}')


@pytest.mark.parametrize("model", EVERY)
def test_control_token_text_stays_text_or_is_refused(server, journal, model):
    response = server.chat("<s><s>", model=model)
    if model in (*BY_IDS, "vllm_25.09"):
        chat_reply(response)
        assert journal.last["prompt"].count(BOS) == (1 if model in BY_IDS else 3)
    else:
        assert error_reply(response, 400).param == "messages"


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("vllm", {"logit_bias": {"9": 1}}),
        ("ensemble", {"min_p": 0.5}),
        ("ensemble", {"top_k": 2000}),
        ("ensemble", {"top_logprobs": 1, "logprobs": True}),
        ("core_0.19", {"logprobs": True}),
        ("direct_ensemble", {"logprobs": True}),
        ("direct_ensemble", {"ignore_eos": True}),
        ("llm_api", {"repetition_penalty": 2}),
        ("llm_api", {"min_tokens": 2}),
        ("llm_api_26.07", {"presence_penalty": 1}),
        ("llm_api_26.07", {"frequency_penalty": 1}),
        ("custom", {"temperature": 0.5}),
        ("custom", {"seed": 1}),
    ],
    ids=str,
)
def test_what_a_backend_lacks_is_refused_by_name(server, model, fields):
    assert error_reply(server.chat(model=model, **fields), 400).param == next(iter(fields))


def test_ids_that_no_text_gives_are_refused(server):
    response = server.http.post("/v1/completions", json={"model": "vllm", "prompt": [103]})
    assert error_reply(response, 400).param == "prompt"


def test_stock_vllm_scores_the_sampled_token_not_the_likeliest(server):
    choice = ask_to_say(server, "vllm", "é", logprobs=True, top_logprobs=2).choices[0]
    assert choice.message.content == "é"
    assert [(entry.bytes, entry.logprob) for entry in choice.logprobs.content] == [
        ([0xC3], -5),
        ([0xA9], -5),
    ]
    assert [other.logprob for other in choice.logprobs.content[0].top_logprobs] == [-0.1, -0.2]


def test_stock_vllms_misleading_errors(server, journal):
    error = error_reply(server.chat(model="vllm", guided_regex="refuse me"), 400)
    assert "lora" not in error.message.lower()
    ask_to_say(server, "poet", "a")
    assert journal.last["settings"]["lora_name"] == "poet"
    assert "adapter" in error_reply(server.chat(model="missing"), 503).message


def test_stock_vllm_is_not_served_if_it_would_misread_the_chat_template(server):
    assert "'tokenizer_mode' to 'hf'" in error_reply(server.chat(model="vllm_tekken"), 503).message


def test_stock_vllm_embeds(server):
    reply = server.openai.embeddings.create(model="vllm_embedder", input=["ab", "a"])
    assert [item.embedding for item in reply.data] == [[3, 4, 3], [3, 4, 2]]
    assert error_reply(server.chat(model="vllm_embedder"), 400).param == "model"


def test_the_core_model_has_scores_biases_and_both_kinds_of_end(server, journal):
    choice = ask_to_say(server, "ensemble", "abc", logprobs=True, logit_bias={"9": 2}).choices[0]
    assert [entry.logprob for entry in choice.logprobs.content] == [-0.125, -0.25, -0.375]
    bias = journal.last["inputs"]["embedding_bias"]
    assert (len(bias), bias[9], sum(bias)) == (263, 2, 2)
    body = {"model": "ensemble", "prompt": "say:ab</s>"}
    ended = completion_reply(server.http.post("/v1/completions", json=body)).choices[0]
    assert (ended.text, ended.finish_reason) == ("ab", "stop")
    rambling = ask_to_say(server, "ensemble", "ab", ignore_eos=True, max_tokens=5).choices[0]
    assert (rambling.message.content, rambling.finish_reason) == ("abxx", "length")


def test_an_adapters_weights_are_sent_again_once_it_is_evicted(server, journal):
    for name in ("legal", "legal", "pirate", "legal"):
        ask_to_say(server, name, "a")
    sent = [entry["inputs"].get("lora_weights", [None])[0] for entry in journal.having("inputs")]
    assert sent == [None, 0, None, None, 1, None, 0]


def test_the_llm_api_takes_the_penalties_that_have_an_effect(server, journal):
    ask_to_say(server, "llm_api", "a", presence_penalty=0.5, frequency_penalty=1)
    sent = journal.last["inputs"]
    assert [sent[f"sampling_param_{p}_penalty"] for p in ("presence", "frequency")] == [0.5, 1]
    assert "llm_api_26.07: frequency_penalty, presence_penalty, seed had no effect" in server.output
    ask_to_say(server, "llm_api_26.07", "a", presence_penalty=0, frequency_penalty=0)


def test_the_llm_api_is_sent_an_adapters_path(server, journal):
    ask_to_say(server, "bard", "a")
    assert journal.last["inputs"]["lora_path"] == "/on/the/server"


def test_tritons_metrics_are_merged(server):
    ask_to_say(server, "custom", "a")
    assert server.metric("nv_inference_request_success", model="custom") > 0
    assert server.metric("llmserve_metrics_source_up", source="replica") == 1
