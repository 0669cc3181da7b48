"""Tests tensor models on a real Triton, through tritonclient."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import onnxruntime
import pytest
import xgboost
from tritonclient.http import InferRequestedOutput
from tritonclient.utils import InferenceServerException

from tests.e2e.harness import MODEL, Server, eventually, write_model
from tests.e2e.tensors.calls import auth, client, factor, infer, send_command, tensors
from tests.networks import ROOT, package, write_multiplier, write_onnx, write_perceptron

ROWS = np.random.default_rng(1).normal(size=(60, 8)).astype("f")
FORESTS = {
    "binary": ({"objective": "binary:logistic"}, "json"),
    "classes": ({"objective": "multi:softprob", "num_class": 3}, "ubj"),
    "winner": ({"objective": "multi:softmax", "num_class": 3}, "json"),
}
ADMIN = {"authorization": "Bearer admin-key"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tensors")
    models, perceptron = root / "models", write_perceptron(root / "perceptron.onnx")
    write_model(models / "m", {"model": MODEL}, "synthetic")
    package("onnx", perceptron, models, "plain")
    delay = ("--max-queue-delay-ms", 200, "--preferred-batch-size", 8)
    package("onnx", perceptron, models, "batched", "--max-batch-size", 8, *delay)
    package("onnx", perceptron, models, "single", "--max-batch-size", 8, "--no-dynamic-batching")

    graph = "g (int64[N, 1] at) => (string[N, 1] word) { word = Gather(words, at) }"
    source = write_onnx(root / "words.onnx", graph, words=np.array(["zero", "uno 鱻"], object))
    package("onnx", source, models, "words", "--max-batch-size", 2, "--max-queue-delay-ms", 500)
    graph = "g (string[N] text, float by, float[N] x) => (string[N] same, float sum)"
    graph += "{ same = Identity(text) y = Mul(x, by) sum = ReduceSum<keepdims = 0>(y) }"
    package("onnx", write_onnx(root / "scalars.onnx", graph), models, "scalars")

    graph = "g (float[N] a, float[N] b, float k) => (float[N] c, float[1] listed)"
    graph += "{ c = Add(a, b) listed = Unsqueeze(k, axes) }"
    package("onnx", write_onnx(root / "sum.onnx", graph, axes=np.array([0])), models, "sum")

    package("onnx", write_multiplier(root / "m.onnx", 3, "y", "z", 3), models, "triple")
    (root / "chain.yaml").write_text(
        "inputs: [x]\nsteps: [model: batched, model: triple]\noutputs: [z, best]"
    )
    package("ensemble", root / "chain.yaml", models, "chain")

    for name, (parameters, form) in FORESTS.items():
        labels = ROWS[:, :3].argmax(1) % parameters.get("num_class", 2)
        xgboost.train(parameters, xgboost.DMatrix(ROWS, labels), 4).save_model(
            root / f"{name}.{form}"
        )
        package("xgboost", root / f"{name}.{form}", models, name)

    flags = ("--input=command:BYTES:1", "--output=received:BYTES:1", "--engine-arg=token=secret")
    package("python", ROOT / "tests/standins/tensor_model.py", models, "scripted", *flags)
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server("--model-repository", root / "models", "--admin-key", "admin-key") as server:
        assert "Not serving" not in server.output
        yield server


def expected(root, rows):
    return onnxruntime.InferenceSession(root / "perceptron.onnx").run(None, {"x": rows})


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_onnx_results_equal_onnxruntimes(server, root, binary, compression):
    result = client(server).infer(
        "plain",
        tensors(binary, x=ROWS),
        outputs=[InferRequestedOutput(name, binary) for name in ("y", "best")],
        request_id="mine",
        headers=auth(),
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert [result.as_numpy(n).tolist() for n in ("y", "best")] == [
        a.tolist() for a in expected(root, ROWS)
    ]
    assert result.get_response().items() >= {"id": "mine", "model_version": "1"}.items()


def test_strings_and_scalars(server):
    text = np.array(["鱻".encode(), b""], object)
    result = infer(server, "scalars", text=text, by=np.array([2], "f"), x=np.array([1, 2], "f"))
    assert (result.as_numpy("same").tolist(), result.as_numpy("sum").tolist()) == (
        text.tolist(),
        [6],
    )


@pytest.mark.parametrize("name", FORESTS)
def test_xgboost_results_equal_xgboosts(server, root, name):
    booster = xgboost.Booster(model_file=root / f"{name}.{FORESTS[name][1]}")
    served = infer(server, name, input__0=ROWS).as_numpy("output__0")
    assert served.tolist() == booster.predict(xgboost.DMatrix(ROWS)).reshape(60, -1).tolist()


@pytest.mark.parametrize(("model", "is_batched"), [("batched", True), ("single", False)])
def test_statistics_show_whether_concurrent_requests_were_batched(server, root, model, is_batched):
    def counts():
        (row,) = client(server).get_inference_statistics(model, headers=auth())["model_stats"]
        return np.array([row["inference_count"], row["execution_count"]])

    before, parts = counts(), np.split(ROWS, np.cumsum([1, 2] * 20)[:-1])
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda rows: infer(server, model, x=rows), parts))
    y, best = (np.concatenate([r.as_numpy(name) for r in results]) for name in ("y", "best"))
    assert y == pytest.approx(expected(root, ROWS)[0], abs=1e-4)
    assert best.ravel().tolist() == y.argmax(1).tolist()
    _, executions = eventually(lambda: (c := counts() - before)[0] == 60 and c.tolist())
    assert executions <= 20 if is_batched else executions == 40


def test_a_bad_request_fails_alone_in_its_batch(server):
    def word(at):
        try:
            return infer(server, "words", at=np.array([[at]])).as_numpy("word").item().decode()
        except InferenceServerException as error:
            return error.status()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(word, [1, 7])) == ["uno 鱻", "400"]


def test_an_ensemble_runs_its_steps(server, root):
    result, (y, best) = infer(server, "chain", x=ROWS[:8]), expected(root, ROWS[:8])
    assert result.as_numpy("z") == pytest.approx(3 * y, abs=1e-4)
    assert result.as_numpy("best").ravel().tolist() == best.tolist()


def test_health_metadata_and_config(server):
    triton = client(server)
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert "binary_tensor_data" in triton.get_server_metadata(auth())["extensions"]
    readiness = [
        triton.is_model_ready(*m, auth())
        for m in (("batched", ""), ("batched", "1"), ("batched", "2"), ("none", ""))
    ]
    assert readiness == [True, True, False, False]
    metadata = triton.get_model_metadata("batched", "1", auth())
    assert (metadata["versions"], metadata["inputs"]) == (
        ["1"],
        [{"name": "x", "datatype": "FP32", "shape": [-1, 8]}],
    )
    config = triton.get_model_config("batched", headers=auth())
    assert config["input"][0].items() >= {"data_type": "TYPE_FP32", "dims": [8]}.items()
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 200_000
    names = {row["name"] for row in triton.get_inference_statistics(headers=auth())["model_stats"]}
    assert names >= {"plain", "chain", "m"}


def test_top_classes_and_parameters_are_tritons(server, root):
    top = [InferRequestedOutput("y", class_count=1)]
    result = client(server).infer("single", tensors(x=ROWS[:1]), outputs=top, headers=auth())
    assert result.as_numpy("y").item().endswith(b":%d" % expected(root, ROWS[:1])[1][0])

    mine = {"text": "鱻", "number": -3, "flag": True}
    tritons = {"sequence_id": 7, "timeout": 10**6}
    reply = send_command(server, "echo", parameters=mine | tritons).json()
    assert json.loads(reply["outputs"][0]["data"][0]) == {"parameters": mine, "sequence": 7}
    assert send_command(server, "echo", parameters={"sequence_id": "x" * 129}).status_code == 400


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": ROWS[:2, :7]}, "The input 'x' must be FP32 [-1, 8], not FP32 [2, 7]."),
        ({"x": ROWS[0]}, "The input 'x' must be FP32 [-1, 8], not FP32 [8]."),
        ({"x": ROWS[:2].astype("d")}, "The input 'x' must be FP32 [-1, 8], not FP64 [2, 8]."),
        ({"x": ROWS[:9]}, "The input 'x' has a batch of 9, but the model takes from 1 to 8."),
        ({"z": ROWS[:2]}, "The model has no input 'z'. It has: x."),
        ({}, "The input 'x' is missing."),
    ],
)
def test_a_wrong_tensor_is_a_400_that_names_it(server, arrays, message):
    with pytest.raises(InferenceServerException) as caught:
        infer(server, "batched", **arrays)
    assert (caught.value.status(), caught.value.message()) == ("400", message)


def test_sizes_that_should_agree_are_named(server):
    with pytest.raises(InferenceServerException, match=r"400.*'N' is . in '[ab]', but . in '[ab]'"):
        infer(server, "sum", a=np.ones(2, "f"), b=np.ones(3, "f"), k=np.ones(1, "f"))


def test_a_scalar_reaches_the_network_as_one(server):
    one = np.ones(1, "f")
    assert infer(server, "sum", a=one, b=one, k=one).as_numpy("listed").shape == (1,)


def test_strings_have_no_top_classes(server):
    refusal = send_command(
        server, "echo", outputs=[{"name": "received", "parameters": {"classification": 1}}]
    )
    assert (refusal.status_code, refusal.json()["error"]) == (
        400,
        "The output 'received' is BYTES, so it has no classes.",
    )


def test_a_client_gets_a_models_error_but_not_its_exception(server):
    failed, raised = send_command(server, "fail"), send_command(server, "raise")
    assert (failed.status_code, raised.status_code) == (500, 500)
    assert failed.json() == {"error": "The model failed: out of paper"}
    assert "secret" not in raised.text
    assert "a secret" in server.output


def test_it_is_no_way_round_the_keys_or_to_a_language_model(server):
    for method, path in (
        ("GET", "/v2"),
        ("GET", "/v2/models/plain"),
        ("POST", "/v2/models/plain/infer"),
    ):
        refusal = httpx.request(method, server.url + path)
        assert (refusal.status_code, refusal.json()["error"][:7]) == (401, "Missing")
    with pytest.raises(InferenceServerException, match="call it through /v1"):
        infer(server, "m", text_input=np.array([b"Hi"], object))
    assert "/v2/models/plain/infer" in server.chat(model="plain").json()["error"]["message"]
    assert "secret" not in server.http.get("/v2/models/scripted/config").text
    assert "secret" in server.http.get("/v2/models/scripted/config", headers=ADMIN).text


@pytest.mark.parametrize(
    "path",
    [
        *("repository/index", "repository/models/plain/unload", "logging", "trace/setting"),
        *("systemsharedmemory/region/r/register", "cudasharedmemory/status"),
        *("models/plain/trace/setting", "models/m/generate", "models/m/generate_stream"),
    ],
)
def test_tritons_other_routes_are_not_there(server, path):
    for method in ("GET", "POST"):
        assert server.http.request(method, f"/v2/{path}", headers=ADMIN).status_code == 404


def test_requests_are_counted_here_and_by_triton(server):
    def counts():
        ours = server.metric(
            "llmserve_requests_total", model="triple", route="infer", outcome="success"
        )
        return np.array([ours, server.metric("nv_inference_request_success", model="triple")])

    before = counts()
    infer(server, "triple", y=np.ones((1, 3), "f"))
    eventually(lambda: (counts() - before).tolist() == [1, 1])
    assert server.metric("llmserve_model_available", model="triple") == 1


def test_a_model_whose_process_dies_fails_its_request_and_comes_back(server):
    with ThreadPoolExecutor() as pool:
        hanging = pool.submit(send_command, server, "hang")
        eventually(lambda: server.metric("llmserve_requests_running"))
        server.part_of("scripted", "backend_stub").kill()
        assert hanging.result(20).status_code in (500, 503)
    eventually(lambda: send_command(server, "echo").is_success, 60)


def test_tensor_models_alone_are_ready_and_limited(tmp_path):
    package("onnx", write_multiplier(tmp_path / "m.onnx", 2), tmp_path / "models", "double")
    limits = ("--key-requests-per-minute", 2, "--http-max-input-size", 1000)
    with Server("--model-repository", tmp_path / "models", *limits) as server:
        assert f"curl {server.url}/v2/models/double " in server.output
        assert server.is_ready()
        assert factor(server, "double") == 2
        for rows, status in ((200, "413"), (1, "429")):
            with pytest.raises(InferenceServerException) as caught:
                infer(server, "double", x=np.ones((rows, 2), "f"))
            assert caught.value.status() == status
