"""Dashboards for vLLM and for Triton both find a model, and neither counts it twice."""

from llmserve.metrics.exposition import merge, parse, with_labels
from llmserve.metrics.naming import reconcile
from tests.replies import assert_valid_exposition, total
from tests.unit.test_exposition import TRITON, VLLM

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = "vllm:prompt_tokens_total"


def merged(vllm_names, triton_models, given=()):
    vllm, triton = [], []
    for process, name in enumerate(vllm_names):
        families = parse(VLLM.replace(NAME, name))
        with_labels(families, lambda _, process=process: {"process": str(process)})
        vllm += families
    for model in triton_models:
        triton += parse(TRITON.replace('model="m"', f'model="{model}"'))
    ambiguous = reconcile(vllm, triton, dict(given))
    assert_valid_exposition(text := merge(vllm, triton))
    return text, ambiguous


def test_one_model_needs_no_mapping():
    text, ambiguous = merged([NAME], ["m"])
    assert ambiguous == {}
    for labels in ({}, {"model_name": NAME}, {"model": "m", "version": "1"}):
        assert total(text, TOKENS, **labels) == 2644
    assert {f.name for f in parse(text)} == {f.name for f in parse(TRITON) + parse(VLLM)}


def test_two_models_stay_apart_by_a_mapping_or_by_their_names():
    for names, given in ((["x", "y"], {"a": "x", "b:1": "y"}), (["x", "b"], {})):
        text, ambiguous = merged(names, ["a", "b"], given)
        assert ambiguous == {}
        assert total(text, TOKENS) == 2 * 2644
        assert total(text, TOKENS, model="a", model_name="x") == 2644


def test_what_is_ambiguous_is_reported_and_still_adds_up():
    text, ambiguous = merged(["x", "y"], ["a", "b"])
    assert ambiguous == {"x": ["a:1", "b:1"], "y": ["a:1", "b:1"]}
    assert (total(text, TOKENS), total(text, TOKENS, model_name="x")) == (2 * 2644, 2644)

    text, ambiguous = merged(["x", "x"], ["a", "b"], {"a": "x", "b": "x"})
    assert ambiguous == {"x": ["a:1", "b:1"]}
    assert (total(text, TOKENS), total(text, TOKENS, process="1")) == (2 * 2644, 2644)


def test_the_bridge_alone_gets_vllms_label():
    text, _ = merged([], ["a", "b"], {"a": 'owner/"x"'})
    assert (
        total(text, TOKENS, model_name='owner/"x"') == total(text, TOKENS, model_name="b") == 2644
    )
