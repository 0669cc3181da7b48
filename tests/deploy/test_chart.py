"""Checks the Helm chart against a real API server, and runs its containers' commands."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import yaml

import llmserve as package
from tests.deploy.cluster import NAMESPACE, api_server, dry_run
from tests.deploy.containers import DEPLOY, Container, moved, synthetic_repository, tool
from tests.deploy.test_images import variables
from tests.e2e.harness import MODEL, llmserve

CHART = DEPLOY / "helm/llmserve"
SCALED = (
    *("--set", "frontend.autoscaling.enabled=true,triton.autoscaling.enabled=true"),
    *("--set", "serviceMonitor.enabled=true,serviceMonitor.labels.release=prometheus"),
)
CACHED = ("--set", "triton.cache.enabled=true")
VARIANTS = {
    "default": (),
    "full": (
        "--values",
        CHART / "values-gpu.yaml",
        "--set",
        "rollouts.enabled=true",
        *SCALED,
        *CACHED,
    ),
    "multi-node": ("--values", CHART / "values-multi-node.yaml", *SCALED, *CACHED),
}
# Their definitions belong to other projects, so the API server here does not know them.
CUSTOM_KINDS = {"LeaderWorkerSet", "ServiceMonitor"}
SECRET = {"api-keys": "client-key", "admin-keys": "admin-key", "metrics-key": "scrape-key"}
COMPONENT = "app.kubernetes.io/component"

each_variant = pytest.mark.parametrize("variant", VARIANTS)


def render(variant, *options, release="llmserve"):
    text = tool("helm", "template", release, CHART, "-n", NAMESPACE, *VARIANTS[variant], *options)
    return list(filter(None, yaml.safe_load_all(text)))


def of_kind(resources, kind):
    return {r["metadata"]["labels"][COMPONENT]: r for r in resources if r["kind"] == kind}


def pods_of(resources):
    pods = [workload["spec"]["template"] for workload in of_kind(resources, "Deployment").values()]
    for workload in of_kind(resources, "LeaderWorkerSet").values():
        group = workload["spec"]["leaderWorkerTemplate"]
        pods += [group["leaderTemplate"], group["workerTemplate"]]
    return {pod["metadata"]["labels"][COMPONENT]: pod for pod in pods}


def selected(selector, candidates):
    def matches(labels):
        expressions = selector.get("matchExpressions", [])
        return selector["matchLabels"].items() <= labels.items() and all(
            rule["operator"] == "In" and labels[rule["key"]] in rule["values"]
            for rule in expressions
        )

    return {name for name, item in candidates.items() if matches(item["metadata"]["labels"])}


def container_of(pod):
    (container,) = pod["spec"]["containers"]
    return container


def port_of(pod, name):
    (port,) = (port for port in container_of(pod)["ports"] if port["name"] == name)
    return port["containerPort"]


def flags_of(container):
    return dict(word.partition("=")[::2] for word in container["args"] if word.startswith("--"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as client:
        yield client


@each_variant
def test_helm_lint(variant):
    tool("helm", "lint", "--strict", CHART, *VARIANTS[variant])


def test_frontends_store_responses_only_where_all_of_them_can_read_them():
    def frontend(values):
        return container_of(pods_of(render("default", "--set", values))["frontend"])

    for values in "frontend.replicas=2", "frontend.replicas=1,frontend.autoscaling.enabled=true":
        assert "--no-store-responses" in frontend(values)["args"]
    for values in "frontend.replicas=1", "stateSecret=valkey":
        assert "--no-store-responses" not in frontend(values)["args"]
    source = {"secretKeyRef": {"name": "valkey", "key": "url"}}
    variable = {"name": "LLMSERVE_STATE_URL", "valueFrom": source}
    assert frontend("stateSecret=valkey")["env"] == [variable]


def test_images_default_to_this_version():
    images = {container_of(pod)["image"] for pod in pods_of(render("default")).values()}
    assert images == {f"llmserve-{name}:{package.__version__}" for name in ("frontend", "cpu")}


@each_variant
@pytest.mark.parametrize("release", ["llmserve", "x" * 53], ids=["usual", "longest"])
def test_the_api_server_accepts_it_under_the_restricted_standard(cluster, variant, release):
    resources = render(variant, release=release)
    pods = [
        {"apiVersion": "v1", "kind": "Pod", **pod, "metadata": {"name": name, **pod["metadata"]}}
        for name, pod in pods_of(resources).items()
    ]
    for resource in [*resources, *pods]:
        if resource["kind"] not in CUSTOM_KINDS:
            reply = dry_run(cluster, resource)
            assert reply.status_code == 201, reply.text
            assert "warning" not in reply.headers


def test_the_api_server_refuses_a_misspelt_field_and_a_root_pod(cluster):
    resources = render("default", "--set", "frontend.resources.requets.cpu=1")
    assert "requets" in dry_run(cluster, of_kind(resources, "Deployment")["frontend"]).text
    pod = pods_of(render("default", "--set", "podSecurityContext.runAsUser=0"))["triton"]
    pod |= {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "root"}}
    assert dry_run(cluster, pod).status_code == 403


@each_variant
def test_pods_get_no_service_links_and_time_to_drain(variant):
    resources = render(variant, "--set", "frontend.drainSeconds=300,triton.drainSeconds=200")
    for name, pod in pods_of(resources).items():
        container = container_of(pod)
        assert pod["spec"]["enableServiceLinks"] is False
        sleep = container["lifecycle"]["preStop"]["sleep"]["seconds"] if name != "triton" else 0
        drain = int(flags_of(container).get("--drain-seconds", 0))
        assert pod["spec"]["terminationGracePeriodSeconds"] > sleep + drain >= 200
        mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
        assert ("/dev/shm" in mounts) == (name != "frontend")


@each_variant
def test_each_selector_finds_its_own_pods(variant):
    resources = render(variant)
    pods = pods_of(resources)
    for name, service in of_kind(resources, "Service").items():
        assert selected({"matchLabels": service["spec"]["selector"]}, pods) == {name}
    budgets = of_kind(resources, "PodDisruptionBudget").values()
    assert sorted(n for b in budgets for n in selected(b["spec"]["selector"], pods)) == sorted(pods)


@pytest.mark.parametrize("variant", ["full", "multi-node"])
def test_autoscalers_own_the_size_of_their_workloads(variant):
    resources = render(variant)
    specs = {(r["apiVersion"], r["kind"], r["metadata"]["name"]): r["spec"] for r in resources}
    scalers = of_kind(resources, "HorizontalPodAutoscaler")
    assert scalers.keys() == {"frontend", "triton"}
    for scaler in scalers.values():
        target = scaler["spec"]["scaleTargetRef"]
        assert "replicas" not in specs[target["apiVersion"], target["kind"], target["name"]]


@each_variant
@pytest.mark.parametrize("scrapers", [True, False])
def test_only_frontends_and_fellow_ranks_reach_triton(variant, scrapers):
    resources = render(
        variant, *(() if scrapers else ("--set-json", "networkPolicy.metricsFrom=[]"))
    )
    pods, allowed = pods_of(resources), set()
    hidden = set()
    for policy in of_kind(resources, "NetworkPolicy").values():
        (target,) = selected(policy["spec"]["podSelector"], pods)
        hidden.add(target)
        for rule in policy["spec"]["ingress"]:
            assert rule["from"], "an empty list admits everyone"
            ports = [entry["port"] for entry in rule.get("ports", [{"port": "any"}])]
            for peer in rule["from"]:
                found = selected(peer["podSelector"], pods) if "podSelector" in peer else {"other"}
                allowed |= {(source, target, port) for source in found for port in ports}
    assert hidden == pods.keys() - {"frontend"}
    expected = {("frontend", "triton", port_of(pods["triton"], "grpc"))}
    if scrapers:
        expected.add(("other", "triton", port_of(pods["triton"], "metrics")))
    if variant == "multi-node":
        expected |= {(source, target, "any") for source in hidden for target in hidden}
    assert allowed == expected


def cache_claims(resources):
    """Maps each kind of pod to the claims that its containers have as their cache folder."""
    claims = {}
    for name, pod in pods_of(resources).items():
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for container in [*pod["spec"].get("initContainers", []), container_of(pod)]:
            mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
            volume = volumes.get(mounts.get("/home/llmserve/.cache"))
            claim = volume and volume["persistentVolumeClaim"]["claimName"]
            claims.setdefault(name, set()).add(claim)
    return claims


def test_every_engine_keeps_its_caches_on_the_claim():
    resources = render("multi-node")
    made = of_kind(resources, "PersistentVolumeClaim")["cache"]["metadata"]["name"]
    assert cache_claims(resources) == {"frontend": {None}, "triton": {made}, "worker": {made}}
    resources = render("default", "--set", "triton.cache.existingClaim=mine")
    assert cache_claims(resources) == {"frontend": {None}, "triton": {"mine"}}
    assert "cache" not in of_kind(resources, "PersistentVolumeClaim")


def test_values_from_before_the_cache_render_as_the_defaults_do():
    assert render("default", "--set", "triton.cache=null") == render("default")
    assert cache_claims(render("default")) == {"frontend": {None}, "triton": {None}}


@each_variant
def test_both_ends_of_mutual_tls_read_the_mounted_secret(variant):
    pods = pods_of(render(variant, "--set", "tritonTlsSecret=pair"))
    for name, flags in {
        "triton": ("--grpc-tls-cert", "--grpc-tls-key", "--grpc-client-ca"),
        "frontend": ("--triton-client-cert", "--triton-client-key", "--triton-ca"),
    }.items():
        container, volumes = container_of(pods[name]), pods[name]["spec"]["volumes"]
        (volume,) = (v["name"] for v in volumes if v.get("secret", {}).get("secretName") == "pair")
        (folder,) = (m["mountPath"] for m in container["volumeMounts"] if m["name"] == volume)
        for flag, field in zip(flags, ("tls.crt", "tls.key", "ca.crt"), strict=True):
            assert f"{flag}={folder}/{field}" in container["args"]


def test_rollouts_are_refused_across_nodes():
    options = (*VARIANTS["multi-node"], "--set", "rollouts.enabled=true")
    assert "rollouts cannot work" in tool("helm", "template", CHART, *options, status=1)


def mounted(pod, container, folder):
    """Returns a local folder for each mount path. All pods share the persistent volume's."""
    places = {}
    for mount in container["volumeMounts"]:
        (volume,) = (volume for volume in pod["spec"]["volumes"] if volume["name"] == mount["name"])
        owner = "shared" if "persistentVolumeClaim" in volume else container_of(pod)["name"]
        places[mount["mountPath"]] = place = folder / owner / mount["name"]
        place.mkdir(parents=True, exist_ok=True)
        for field, key in SECRET.items() if "secret" in volume else ():
            (place / field).write_text(key)
    return places


def start(pod, folder, addresses):
    container = container_of(pod)
    env = {"CUDA_VISIBLE_DEVICES": "0"} if "--gpu" in container["args"] else {}
    for variable in container.get("env", []):
        source = variable["valueFrom"].get("secretKeyRef")
        env[variable["name"]] = SECRET[source["key"]] if source else "127.0.0.1"
    return Container(container["args"], mounted(pod, container, folder) | addresses, env)


def probe(pod, server, kinds=("startup", "liveness", "readiness")):
    for kind in kinds:
        request = container_of(pod)[f"{kind}Probe"]["httpGet"]
        server.wait_for(port_of(pod, request["port"]), request["path"])


def grpc_address(resources):
    service = of_kind(resources, "Service")["triton"]
    assert service["spec"]["clusterIP"] == "None"
    # Nothing translates the ports of a headless Service.
    port = port_of(pods_of(resources)["triton"], "grpc")
    return f"{service['metadata']['name']}.{NAMESPACE}.svc:{port}", port


@contextlib.contextmanager
def running(resources, folder):
    pods, (address, port) = pods_of(resources), grpc_address(resources)
    # The run below is on loopback, where it would pass without this flag.
    assert "--expose-triton" in container_of(pods["triton"])["args"]
    with (
        start(pods["triton"], folder, {}) as replica,
        start(pods["frontend"], folder, {address: replica.address(port)}) as frontend,
    ):
        probe(pods["triton"], replica)
        probe(pods["frontend"], frontend)
        assert frontend.generate().status_code == 401
        assert frontend.generate(SECRET["api-keys"]).status_code == 200
        yield {"frontend": frontend, "triton": replica}


def test_the_default_commands_serve_and_stop_cleanly(tmp_path):
    synthetic_repository(tmp_path / "shared/models")
    with running(render("default"), tmp_path) as servers:
        for server in servers.values():
            server.process.terminate()
            assert server.process.wait(30) == 0


def test_a_frontend_starts_on_an_empty_volume_with_no_replica(tmp_path):
    """An operator first fills the volume from inside a frontend's pod."""
    resources = render("default")
    pod, (address, _) = pods_of(resources)["frontend"], grpc_address(resources)
    with start(pod, tmp_path, {address: f"unix:{tmp_path}/absent"}) as frontend:
        probe(pod, frontend, ("startup", "liveness"))
        assert frontend.get(9000, "/health/ready").status_code == 503


def test_the_full_commands_promote_and_export_what_the_autoscalers_read(tmp_path):
    resources, models = render("full"), synthetic_repository(tmp_path / "shared/models")
    pods, services = pods_of(resources), of_kind(resources, "Service")
    with running(resources, tmp_path) as servers:
        scraped = {}
        for monitor in of_kind(resources, "ServiceMonitor").values():
            (name,) = selected(monitor["spec"]["selector"], services)
            (endpoint,) = monitor["spec"]["endpoints"]
            (port,) = (p for p in services[name]["spec"]["ports"] if p["name"] == endpoint["port"])
            access = endpoint.get("authorization")
            key = access and SECRET[access["credentials"]["key"]]
            reply = servers[name].get(
                port_of(pods[name], port["targetPort"]), endpoint["path"], key
            )
            lines = reply.raise_for_status().text.splitlines()
            scraped[name] = {line.replace("{", " ").split()[0] for line in lines if line}
        for name, scaler in of_kind(resources, "HorizontalPodAutoscaler").items():
            needed = {entry["pods"]["metric"]["name"] for entry in scaler["spec"]["metrics"]}
            assert {n for n, families in scraped.items() if needed <= families} == {name}

        shutil.copytree(models / "m/1", models / "m/2")
        promotion = ("/admin/models/m/promote", {"version": 2, "steps": [100], "step_seconds": 0.1})
        assert servers["frontend"].post(*promotion, SECRET["api-keys"]).is_client_error
        reply = servers["frontend"].post(*promotion, SECRET["admin-keys"])
        assert reply.is_success, reply.text
        assert json.loads((models / "m.rollout.json").read_text())["live"] == 2


def test_a_groups_leader_and_workers_agree_and_the_leader_serves(tmp_path):
    resources = render("multi-node", "--set", f"multiNode.model={MODEL},multiNode.name=m")
    pods = pods_of(resources)
    repositories = {}
    for name in ("triton", "worker"):
        (init,) = pods[name]["spec"]["initContainers"]
        places = mounted(pods[name], init, tmp_path)
        llmserve(*(moved(word, places) for word in init["args"]))
        read = flags_of(container_of(pods[name]))["--model-repository"]
        repositories[name] = Path(moved(read, places))
    repository, worker = repositories["triton"], container_of(pods["worker"])
    written, of_worker = (
        json.loads((folder / "m/1/model.json").read_text()) for folder in repositories.values()
    )
    assert written == of_worker
    assert written["master_addr"] == "$(LWS_LEADER_ADDRESS)"

    # This Python has no vLLM, so the worker's command gets as far as importing it.
    words = (moved(word, places).replace("$(LWS_WORKER_INDEX)", "1") for word in worker["args"])
    assert "cannot import vllm" in llmserve(*words, status=1)

    size = of_kind(resources, "LeaderWorkerSet")["group"]["spec"]["leaderWorkerTemplate"]["size"]
    gpus = worker["resources"]["limits"]["nvidia.com/gpu"]
    assert written["nnodes"] == size
    assert written["tensor_parallel_size"] * written["pipeline_parallel_size"] == size * gpus
    pins = variables("vllm", "ARG")
    machine = ("--triton-release", pins["TRITON_RELEASE"], "--vllm-version", pins["VLLM_VERSION"])
    llmserve("doctor", "--model-repository", repository, "--gpus", gpus, *machine)

    shutil.rmtree(repository / "m")  # The synthetic engine has no ranks.
    synthetic_repository(repository)
    with running(resources, tmp_path):
        pass
