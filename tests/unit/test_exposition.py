import asyncio
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from llmserve.metrics.exposition import merge, parse
from llmserve.metrics.frontend import FrontendMetrics
from llmserve.metrics.sources import Scraper, Source, http_reader, socket_sources
from tests.replies import assert_valid_exposition, total

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRITON = (FIXTURES / "triton-with-vllm-bridge.prom").read_text()
VLLM = (FIXTURES / "vllm-multiprocess.prom").read_text()


def from_engine(model, instance="0"):
    """Returns vLLM's families as an llmserve engine labels them."""
    return parse(VLLM.replace("{", f'{{model="{model}",version="1",model_instance="{instance}",'))


def test_a_family_in_two_sources_is_counted_once():
    merged = merge(from_engine("m"), parse(TRITON))
    assert_valid_exposition(merged)
    assert total(merged, "vllm:prompt_tokens_total") == 2644
    assert total(merged, "vllm:e2e_request_latency_seconds_count") == total(
        VLLM, "vllm:e2e_request_latency_seconds_count"
    )
    assert {f.name for f in parse(merged)} == {f.name for f in parse(TRITON) + parse(VLLM)}


def test_other_models_and_instances_are_all_counted():
    merged = merge(from_engine("other", "0") + from_engine("other", "1"), parse(TRITON))
    assert_valid_exposition(merged)
    assert total(merged, "vllm:prompt_tokens_total") == 3 * 2644


def test_tritons_lines_pass_through_unchanged():
    assert merge(parse(TRITON)).splitlines() == TRITON.splitlines()


def test_a_family_keeps_one_type():
    merged = merge(parse("# TYPE a gauge\na 1\n"), parse('# TYPE a counter\na{model="m"} 2\n'))
    assert merged == "# TYPE a gauge\na 1\n"


@given(st.sets(st.text('a"\\\n{},= #', max_size=6), min_size=1, max_size=4))
def test_any_label_value_survives(values):
    registry = CollectorRegistry()
    gauge = Gauge("g", "About\nit.", ["model"], registry=registry)
    for value in values:
        gauge.labels(value).set(1)
    text = generate_latest(registry).decode()
    assert merge(parse(text), parse(text)) == text


@pytest.mark.parametrize("text", ["<html>", "a{b=c} 1", "a one", 'a{b="c} 1', "# TYPE a thing"])
def test_garbage_is_rejected(text):
    with pytest.raises(ValueError, match=r"not a sample|float|unknown metric type"):
        parse(text)


async def test_a_dead_or_garbled_source_does_not_fail_the_scrape(tmp_path_factory):
    sockets = tmp_path_factory.mktemp("s")

    def saying(text):
        return lambda _, writer: (writer.write(text), writer.close())

    async with (
        await asyncio.start_unix_server(saying(b"good 1\n"), sockets / "1.prom"),
        await asyncio.start_unix_server(saying(b"bad{ 1\n"), sockets / "2.prom"),
        http_reader(sockets / "no-triton") as triton,
    ):
        sources = [*socket_sources("engines", sockets), Source("triton", triton)]
        text = await Scraper(lambda: sources, FrontendMetrics().expose).scrape()
    assert_valid_exposition(text)
    assert total(text, "good") == 1
    assert 'llmserve_metrics_source_up{source="triton"} 0' in text
    assert 'llmserve_metrics_source_up{source="engines"} 0' in text
