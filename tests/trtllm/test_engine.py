"""Loads the engine in this process, over a tiny random model, once for each configuration."""

import asyncio
import json
import logging
import sys

import peft
import pytest
import torch
from tensorrt_llm import guided_decoder
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from llmserve.constraints.grammar import NO_FORCING
from llmserve.logs import log
from llmserve.protocol.delta import GRAMMAR_FAILED, Delta
from llmserve.protocol.errors import ENGINE_STOPPED
from llmserve.protocol.tasks import Generate, Sampling
from llmserve.worker.engines.tensorrt_llm.loading import load_unmeasured
from llmserve.worker.placement import Instance
from llmserve.worker.spec import LoadError, ModelSpec
from tests.e2e.harness import MODEL, eventually

PROMPT = [100, 200, 300]
END, OTHER_END = 2, 7
GREEDY = Sampling(temperature=0)
PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 49152}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 512}
    config = LlamaConfig(**sizes, **counts, initializer_range=0.3, eos_token_id=[END, OTHER_END])
    return LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model().save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def load(checkpoint):
    engines = []

    async def load(adapters=None, position=0, **arguments):
        spec = ModelSpec(
            {"model": checkpoint, "served_model_name": ["m"]} | arguments,
            adapters or {},
            Instance(position),
        )
        engines.append(await load_unmeasured(spec))
        return engines[-1]

    yield load
    for engine in engines:
        engine.close()


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.WARNING, log.name)
    return caplog


async def generate(engine, sampling=GREEDY, length=6, prompt=PROMPT, **task):
    deltas, whole = asyncio.Queue(), Delta([], logprobs=[])
    engine.start(Generate(prompt, length, sampling, **task), deltas.put_nowait)
    while not whole.is_last:
        delta = await asyncio.wait_for(deltas.get(), 30)
        whole.tokens += delta.tokens
        whole.logprobs += delta.logprobs or ()
        whole.finish, whole.failure = delta.finish, delta.failure
    return whole


@torch.no_grad()
def assert_logprobs_are_those_of(model, reply):
    rows = model(torch.tensor([PROMPT + reply.tokens])).logits[0, len(PROMPT) - 1 : -1]
    for row, token, found in zip(rows.log_softmax(-1), reply.tokens, reply.logprobs, strict=True):
        assert found.logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert [other for other, _ in found.top_logprobs] == row.topk(2).indices.tolist()


async def test_what_the_default_sampler_ignores_is_withdrawn_with_a_reason(load, logged):
    engine = await load(override_generation_config={"repetition_penalty": 1.1, "top_k": 5})
    assert engine.card.features == {
        *("temperature", "top_p", "top_k", "ignore_eos", "logit_bias"),
        *("logprobs", "top_logprobs", "tools", "grammar", "special_tokens"),
    }
    for name in ("seed", "min_p", *PENALTIES):
        assert f"m: {name} will be refused: TensorRT-LLM ignores it" in logged.text
    assert engine.card.defaults == Sampling(top_k=5)
    assert "default repetition_penalty of 1.1 is not applied" in logged.text


async def test_the_cpp_sampler_keeps_seeds_and_penalties_and_loses_log_probabilities(load):
    engine = await load(sampler_type="TRTLLMSampler")
    assert {"seed", "min_p", "grammar", *PENALTIES} <= engine.card.features
    assert "logprobs" not in engine.card.features

    replies = [(await generate(engine, Sampling(seed=seed))).tokens for seed in (5, 5, None, None)]
    assert replies[0] == replies[1]
    assert replies[2] != replies[3]
    (first,) = (await generate(engine, length=1)).tokens
    prompt_only = Sampling(temperature=0, presence_penalty=-1000)
    assert (await generate(engine, prompt_only, 2)).tokens == [first, first]
    ended = await generate(engine, Sampling(logit_bias={END: 100}))
    assert (ended.tokens, ended.finish) == ([END], "stop")


async def test_the_pinned_llguidance_loses_grammars(load, logged, monkeypatch):
    monkeypatch.setattr(guided_decoder, "HAS_PINNED_LLGUIDANCE", True)
    assert "grammar" not in (await load()).card.features
    assert "needs llguidance 1.7" in logged.text


async def test_a_grammar_that_is_ignored_is_withdrawn(load, monkeypatch):
    monkeypatch.setattr(guided_decoder.GuidedDecoder, "mask", lambda *_: None)
    assert "grammar" not in (await load()).card.features


async def test_log_probabilities_are_the_models_own_whatever_chose_the_token(load):
    engine, model = await load(), tiny_model()
    for task in (
        {"sampling": GREEDY},
        {"sampling": Sampling(temperature=2, top_k=-1)},  # Its tokens are far from the likeliest.
        {"sampling": Sampling(logit_bias={500: 100})},
        {"grammar": f'start: "zq"{NO_FORCING}'},
    ):
        for length in (1, 4):
            reply = await generate(engine, length=length, logprobs=2, **task)
            assert reply.tokens
            assert_logprobs_are_those_of(model, reply)


async def test_every_kind_of_stop_token_ends_the_request_in_the_rank_too(load):
    engine = await load()
    greedy = (await generate(engine)).tokens
    stopped = await generate(engine, length=500, stop_token_ids=(greedy[2],))
    assert (stopped.tokens, stopped.finish) == (greedy[:3], "stop")
    ended = await generate(engine, Sampling(logit_bias={OTHER_END: 100}), 500)
    assert (ended.tokens, ended.finish) == ([OTHER_END], "stop")
    await asyncio.sleep(0)
    assert all(request.result.is_aborted for request in engine.llm.rank.active)
    ignored = await generate(engine, Sampling(logit_bias={END: 100}, ignore_eos=True), 3)
    assert (ignored.tokens, ignored.finish) == ([END] * 3, "length")


async def test_a_biased_request_shares_a_batch(load):
    engine = await load()
    alone = await generate(engine, length=40)
    biased = Sampling(logit_bias={500: 100})
    replies = await asyncio.gather(generate(engine, biased, 40), generate(engine, length=40))
    assert [reply.tokens for reply in replies] == [[500] * 40, alone.tokens]


async def test_cancelling_aborts_the_request(load):
    engine, deltas = await load(), asyncio.Queue()
    cancel = engine.start(Generate(PROMPT, 500, Sampling(ignore_eos=True)), deltas.put_nowait)
    await deltas.get()
    (request,) = engine.llm.rank.active
    cancel()
    await asyncio.to_thread(eventually, lambda: not engine.llm.rank.active)
    assert request.result.is_aborted


async def test_speculation_that_cannot_sample_refuses_to(load, logged):
    mtp = {"decoding_type": "MTP", "max_draft_len": 3}
    engine = await load(speculative_config=mtp)
    assert engine.card.defaults.greedy
    assert "allow_advanced_sampling" in logged.text
    assert (await generate(engine, Sampling())).failure.param == "temperature"
    assert engine.card.features.isdisjoint({"logit_bias", "logprobs"})
    assert engine.card.max_logprobs == 0
    greedy = (await generate(engine)).tokens
    assert (await generate(engine, stop_token_ids=(greedy[1],))).tokens == greedy[:2]

    engine = await load(speculative_config=mtp | {"allow_advanced_sampling": True})
    assert (await generate(engine, Sampling(ignore_eos=True))).finish == "length"


async def test_a_request_that_is_at_fault_leaves_the_engine_healthy(load):
    engine = await load(kv_cache_config={"max_tokens": 64}, max_num_batched_tokens=8)
    assert (await generate(engine, prompt=PROMPT * 10)).finish == "length"
    assert (await generate(engine, prompt=PROMPT * 30)).failure.kind == "too_long"
    assert (await generate(engine, grammar="start: nothing")).failure.message == GRAMMAR_FAILED
    assert (await generate(engine, prompt=[10**6])).failure.kind == "failed"
    assert engine.healthy


@pytest.mark.parametrize(
    "fault",
    [lambda llm: llm.rank.break_cuda(), lambda llm: setattr(llm, "background_error", OSError())],
    ids=["CUDA error", "dead rank"],
)
async def test_an_engine_that_cannot_generate_is_unhealthy(load, fault):
    engine = await load()
    fault(engine.llm)
    assert (await generate(engine)).failure.message == ENGINE_STOPPED
    assert not engine.healthy


def save_adapter(folder, **config):
    lora = peft.LoraConfig(r=96, init_lora_weights=False, lora_alpha=192, **config)
    tuned = peft.get_peft_model(tiny_model(), lora).eval()
    tuned.save_pretrained(folder)
    return tuned


async def test_adapters_apply_to_every_token(load, tmp_path):
    tuned = {
        name: save_adapter(tmp_path / name, target_modules=modules)
        for name, modules in {"a": ["q_proj", "v_proj"], "b": r".*\.(gate|down)_proj"}.items()
    }
    engine = await load({name: str(tmp_path / name) for name in tuned})
    for name, model in (tuned | {None: tiny_model()}).items():
        for sampling in (GREEDY, Sampling(temperature=2)):
            assert_logprobs_are_those_of(
                model, await generate(engine, sampling, logprobs=2, adapter=name)
            )


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["norm"]}, "norm.weight"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
    ],
)
async def test_an_adapter_that_would_be_half_applied_is_refused(load, tmp_path, config, named):
    save_adapter(tmp_path, target_modules=["q_proj"], **config)
    with pytest.raises(LoadError, match=named):
        await load({"a": str(tmp_path)})


async def test_an_adapter_that_cannot_run_fails_the_load(load, tmp_path):
    save_adapter(tmp_path, target_modules=["q_proj"])
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": None}))
    with pytest.raises(LoadError, match="cannot generate with adapter 'a'"):
        await load({"a": str(tmp_path)})


async def test_arguments_reach_the_llm_under_its_own_names(load):
    engine = await load(
        max_model_len=128,
        max_num_seqs=3,
        tensor_parallel_size=2,
        enforce_eager=True,
        kv_cache_config={"dtype": "fp8"},
        extra_llm_api_options={"stream_interval": 4},
    )
    args = engine.llm.args
    assert (args.max_seq_len, args.max_batch_size, args.tensor_parallel_size) == (128, 3, 2)
    assert (args.kv_cache_config, args.stream_interval) == ({"dtype": "fp8"}, 4)
    assert (args.cuda_graph_config, engine.card.context_length) == (None, 128)


async def test_an_instance_has_its_own_gpus_before_cuda_starts(load, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b,MIG-c,MIG-d")
    for module in ("tensorrt_llm", "tensorrt_llm.llmapi.llm"):
        monkeypatch.delitem(sys.modules, module)
    await load(position=1, context_parallel_size=2)
    on_import = sys.modules["tensorrt_llm.llmapi.llm"].ENVIRONMENT
    assert on_import["CUDA_VISIBLE_DEVICES"] == "MIG-c,MIG-d"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"extra_llm_api_options": {"guided_decoding_backend": "xgrammar"}}, "llmserve sets"),
        ({"extra_llm_api_options": {"max_seq_len": 8}}, "set 'max_model_len'"),
        ({"gpu_memory_utilization": 0.5}, "cannot honour 'gpu_memory_utilization'"),
        ({"model": "sentence-transformers/all-MiniLM-L6-v2"}, "no embedding models"),
    ],
)
async def test_what_cannot_be_honoured_is_refused(load, arguments, message):
    with pytest.raises(LoadError, match=message):
        await load(**arguments)
