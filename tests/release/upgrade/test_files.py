"""The files that `package` writes, and the key files and catalogues that people have written."""

import codecs
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from tests.release.upgrade.repository import package_all


def contents(repository):
    files = (path for path in repository.rglob("*") if path.is_file())
    return {str(path.relative_to(repository)): path.read_bytes() for path in files}


@pytest.fixture
def assert_both_write_the_same(released, present, tmp_path):
    """Both write at one path, because a file may hold it."""

    def check(write):
        write(released, repository := tmp_path / "models")
        expected = contents(repository)
        shutil.rmtree(repository)
        write(present, repository)
        assert expected
        assert contents(repository) == expected

    return check


def test_package_writes_the_released_files(assert_both_write_the_same, sources):
    assert_both_write_the_same(lambda version, folder: package_all(version, sources, folder))


@pytest.mark.parametrize(
    "line",
    [
        "vllm {0}/llama --tensor-parallel-size 2 --pipeline-parallel-size 3 --context-length 99"
        " --trust-remote-code --tokenizer {0}/embedder --engine-arg max-logprobs=5",
        "vllm {0}/llama --backend stock --adapter poet={0}/adapter --version-policy latest:2",
        "vllm {0}/llama --backend stock --triton-release 26.01 --max-batch-size 3",
        "python {0}/add1.py --input x:FP32:-1 --output y:FP32:-1 --engine-arg key=1",
        "onnx {0}/double.onnx --max-batch-size 8 --preferred-batch-size 2 --preferred-batch-size 4"
        " --max-queue-delay-ms 1.5 --preserve-ordering --instances 2 --instance-kind cpu",
        "onnx {0}/double.onnx --max-batch-size 8 --no-dynamic-batching --version-policy specific:1",
    ],
)
def test_the_flags_and_variables_of_package(assert_both_write_the_same, sources, line):
    words = [word.format(sources) for word in line.split()]

    def write(version, repository):
        env = {
            "TRITON_MODEL_REPOSITORY": repository,
            "TRITON_MAX_BATCH_SIZE": 7,
            "NVIDIA_TRITON_SERVER_VERSION": "25.09",
        }
        version.run("package", *words, "--name", "m", env=env)

    assert_both_write_the_same(write)


def test_package_adds_to_a_released_repository(assert_both_write_the_same, released, sources):
    def write(version, repository):
        where = ("--name", "m", "--model-repository", repository)
        for writer in (released, released, version):
            writer.run("package", "transformers", sources / "llama", *where)
        version.run("package", "vllm", sources / "llama", *where)
        version.run("package", "catalog", sources / "items.csv", *where)

    assert_both_write_the_same(write)


def test_doctor_passes_a_released_repository(released, present, sources, tmp_path):
    package_all(released, sources, tmp_path)
    present.run("doctor", "--model-repository", tmp_path)


KEYS = "# Clés\r\n\r\nsk-one\r\nsk-two  requests_per_minute=5 tokens_per_minute=9 concurrency=1 # B"


@pytest.mark.parametrize(
    "content",
    [
        *(
            pytest.param(KEYS.encode(encoding), id=encoding)
            for encoding in ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32")
        ),
        pytest.param(codecs.BOM_UTF16_BE + KEYS.encode("utf-16-be"), id="utf-16-be"),
        pytest.param(KEYS.encode("utf-16-le"), id="utf-16-le without a mark"),
        pytest.param(KEYS.encode("utf-16-be"), id="utf-16-be without a mark"),
    ],
)
def test_a_key_file(released, present, tmp_path, content):
    """An admin key may not be an API key too, which shows which keys were read."""
    (file := tmp_path / "keys").write_bytes(content)
    missing = str(tmp_path / "missing")

    def reaches_the_repository(version, *keys):
        status, output = version.attempt("serve", "--model-repository", missing, "--port", 0, *keys)
        assert status == 1, output
        return missing in output

    for version in (released, present):
        assert reaches_the_repository(version, "--api-key-file", file, "--admin-key", "sk-other")
        assert not reaches_the_repository(version, "--api-key-file", file, "--admin-key", "sk-one")
        assert not reaches_the_repository(version, "--admin-key-file", file, "--api-key", "sk-two")


CSV = "semantic_id,item_id,partition\r\n1_1,café,north\r\n1_2,{},north\r\n"
LINES = '{{"semantic_id": "1_1", "item_id": "café"}}\n{{"semantic_id": 12, "item_id": "{}"}}\n'


def parquet(item):
    table = pyarrow.table({"semantic_id": ["1_1", "1_2"], "item_id": ["café", item]})
    pyarrow.parquet.write_table(table, buffer := pyarrow.BufferOutputStream())
    return buffer.getvalue().to_pybytes()


CATALOGUES = {
    "csv": lambda item: CSV.format(item).encode(),
    "csv with a mark": lambda item: CSV.format(item).encode("utf-8-sig"),
    "utf-16-le": lambda item: codecs.BOM_UTF16_LE + CSV.format(item).encode("utf-16-le"),
    "utf-16-be": lambda item: codecs.BOM_UTF16_BE + CSV.format(item).encode("utf-16-be"),
    "semicolons": lambda item: ("sep=;\n" + CSV.format(item).replace(",", ";")).encode(),
    "bars under a title": lambda item: ("Items\n\n" + CSV.format(item).replace(",", "|")).encode(),
    "json lines": lambda item: LINES.format(item).encode(),
    "json lines with a mark": lambda item: LINES.format(item).encode("utf-8-sig"),
    "json lines in utf-16": lambda item: LINES.format(item).encode("utf-16"),
    "parquet": parquet,
}


def takes_catalogue(version, folder, content):
    (folder / "items").write_bytes(content)
    where = ("--name", "m", "--model-repository", folder, "--dry-run")
    status, output = version.attempt("package", "catalog", folder / "items", *where)
    assert status in (0, 1), output
    return status == 0


@pytest.mark.parametrize("kind", CATALOGUES)
def test_a_catalogue_is_read_to_its_last_row(released, present, tmp_path, kind):
    for version in (released, present):
        assert takes_catalogue(version, tmp_path, CATALOGUES[kind]("茶"))
        assert not takes_catalogue(version, tmp_path, CATALOGUES[kind](""))


def test_a_catalogue_in_a_code_page_is_refused_rather_than_guessed(released, present, tmp_path):
    for version in (released, present):
        assert not takes_catalogue(version, tmp_path, CSV.format("tea").encode("cp1252"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_rollout_file_written_by_hand(assert_both_write_the_same, released, sources, encoding):
    def write(version, repository):
        where = ("--name", "m", "--model-repository", repository)
        for _ in range(3):
            released.run("package", "transformers", sources / "llama", *where)
        (repository / "m.rollout.json").write_text(json.dumps({"live": 2}), encoding)
        version.run("package", "catalog", sources / "items.csv", *where)
        assert (repository / "m/2/catalog").exists()

    assert_both_write_the_same(write)
