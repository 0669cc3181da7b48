import json

import pytest
from typer.testing import CliRunner

from llmserve.cli.main import app
from llmserve.repository.reader import StoredModel
from tests.standins import layout


@pytest.fixture
def package(tmp_path):
    source = layout.write_tokenizer(tmp_path / "source")

    def run(*flags):
        target = ("--name", "m", "--model-repository", tmp_path / "models")
        words = map(str, ("package", "tensorrt-llm", source, *target, *flags))
        return CliRunner().invoke(app, list(words), catch_exceptions=False)

    return run


def test_llmserves_backend_needs_no_toolchain(package, tmp_path):
    flags = ("--tensor-parallel-size", 2, "--max-batch-size", 4, "--engine-arg", "dtype=bfloat16")
    assert package("--backend", "llmserve", *flags).exit_code == 0
    model = StoredModel.read(tmp_path / "models/m")
    assert (model.config.backend, model.parameters) == ("llmserve", {"engine": "tensorrt-llm"})
    written = json.loads((tmp_path / "models/m/1/model.json").read_text())
    expected = {"tensor_parallel_size": 2, "max_num_seqs": 4, "dtype": "bfloat16"}
    assert written.items() >= expected.items()


@pytest.mark.parametrize("flags", [(), ("--backend", "stock")])
def test_the_default_is_still_the_stock_model(package, flags):
    assert "lacks TensorRT-LLM's own" in package("--dry-run", *flags).output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--backend", "llmserve", "--build"), "--build does not apply"),
        (("--backend", "llmserve", "--engine-arg", "kv_cache_conf=1"), "'kv_cache_config'?"),
        (("--backend", "ours"), "must be llmserve or stock"),
    ],
)
def test_mistakes_are_refused(package, tmp_path, flags, message):
    result = package(*flags)
    assert result.exit_code
    assert message in result.output
    assert not (tmp_path / "models/m").exists()
