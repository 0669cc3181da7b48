import json
import pkgutil
import sys
import tomllib
from pathlib import Path

import pytest

from llmserve.protocol.tasks import Sampling
from llmserve.worker.checkpoint import sampling_defaults
from llmserve.worker.engines.selection import choose, load_engine
from llmserve.worker.engines.synthetic import Options
from llmserve.worker.spec import LoadError, ModelSpec


@pytest.mark.parametrize(
    ("installed", "error", "gpu", "engine"),
    [
        (True, None, True, "vllm"),
        (True, None, False, "vllm"),
        (True, "no device", False, "transformers"),
        (False, None, False, "transformers"),
        (False, None, True, "transformers"),
    ],
)
def test_auto(installed, error, gpu, engine):
    assert choose(installed, lambda: error, gpu)[0] == engine


def test_auto_does_not_fall_back_from_a_broken_vllm_on_a_gpu():
    with pytest.raises(LoadError, match=r"GPU is visible.*libcudart"):
        choose(True, lambda: "ImportError: libcudart", gpu_visible=True)


@pytest.mark.parametrize("parameters", [{"engine": "tgi"}, {"engin": "vllm"}])
async def test_a_mistake_in_config_pbtxt(parameters):
    with pytest.raises(LoadError, match=r"'tgi'|'engin'"):
        await load_engine(parameters, ModelSpec({"model": "x"}))


async def test_without_tensorrt_llm_the_error_names_the_extra_and_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    with pytest.raises(LoadError, match=r"'tensorrt-llm' extra.*--engine-python") as raised:
        await load_engine({"engine": "tensorrt-llm"}, ModelSpec({"model": "x"}))
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert "tensorrt-llm" in project["optional-dependencies"]
    assert callable(
        pkgutil.resolve_name(project["scripts"][str(raised.value).split("`")[1].split()[0]])
    )


def read(folder, content):
    (folder / "model.json").write_bytes(content)
    return ModelSpec.read("name", folder).parse("synthetic", Options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_model_json_as_windows_saves_it(tmp_path, encoding):
    options = read(tmp_path, '{\r\n"model": "x", "text": "é"\r\n}'.encode(encoding))
    assert (options.model, options.text, options.served_model_name) == ("x", "é", ["name"])


def test_a_folder_beside_model_json_is_the_model(tmp_path):
    (tmp_path / "weights").mkdir()
    assert read(tmp_path, b'{"model": "weights"}').model == str(tmp_path / "weights")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gpu_memory_utilization": 0.5}, "cannot honour 'gpu_memory_utilization'"),
        ({"max_model_length": 5}, "did you mean 'max_model_len'"),
        ({"max_model_len": 0}, "max_model_len"),
        ({"model": None}, 'needs a "model"'),
        ({"served_model_name": [1]}, "served_model_name"),
    ],
)
def test_what_an_engine_cannot_honour_is_refused(tmp_path, arguments, message):
    with pytest.raises(LoadError, match=message):
        read(tmp_path, json.dumps({"model": "x"} | arguments).encode())


@pytest.mark.parametrize(
    ("content", "message"), [(b'{"model": "x",}', "line 1"), (b'{"a": 1, "a": 2}', "'a' twice")]
)
def test_malformed_model_json(tmp_path, content, message):
    with pytest.raises(LoadError, match=message):
        read(tmp_path, content)


def test_sampling_defaults_come_from_the_generation_config():
    config = {"temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 5}
    assert sampling_defaults(config) == Sampling(temperature=0.6, top_k=20)
    assert sampling_defaults(config | {"do_sample": False}).greedy


def test_text_where_vllm_wants_a_flag_or_a_number():
    types = {"trust_remote_code": bool, "max_model_len": int | None, "revision": str | None}
    given = {"trust_remote_code": "False", "max_model_len": "64", "revision": "1"}
    expected = {"trust_remote_code": False, "max_model_len": 64, "revision": "1"}
    assert ModelSpec(given).with_types(types) == expected
    with pytest.raises(LoadError, match="trust_remote_code"):
        ModelSpec({"trust_remote_code": "no"}).with_types(types)
