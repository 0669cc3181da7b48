"""Prints the Grafana dashboard as JSON.

python deploy/grafana/build_dashboard.py > deploy/grafana/dashboards/llmserve.json
"""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef, TooltipDisplayMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    VariableOption,
    VariableRefresh,
)

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
JOB = 'job=~"$job"'
# Both match the served name. On an engine's series, `model` is Triton's name, which may differ.
MODEL = 'model=~"$model"'
ENGINE = 'model_name=~"$model"'


def series(name: str, *matchers: str) -> str:
    return f"{name}{{{', '.join([JOB, *matchers])}}}"


def rate(name: str, *matchers: str) -> str:
    return f"rate({series(name, *matchers)}[$__rate_interval])"


def total(by: str, name: str, *matchers: str, per_second: bool = False) -> str:
    """Sums an engine's series. Every frontend reports every replica, so each is taken once."""
    read = rate if per_second else series
    shared, own = read(name, *matchers, 'replica!=""'), read(name, *matchers, 'replica=""')
    return f"sum by ({by}) (max without (instance, pod) ({shared}) or {own})"


def panel(title: str, unit: str, description: str, queries: dict[str, str]) -> timeseries.Panel:
    """Builds a time series panel. `queries` maps each legend to its PromQL expression."""
    built = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .unit(unit)
        .min(0)
        .span(8)
        .height(8)
        .fill_opacity(10)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    )
    for index, (legend, expression) in enumerate(queries.items()):
        query = prometheus.Dataquery().expr(expression).legend_format(legend).range()
        built.with_target(query.ref_id(chr(ord("A") + index)))
    return built


def latency(title: str, description: str, histogram: str) -> timeseries.Panel:
    buckets = f"sum by (model, le) ({rate(f'{histogram}_bucket', MODEL)})"
    queries = {
        f"{{{{model}}}} p{percent}": f"histogram_quantile({percent / 100}, {buckets})"
        for percent in (50, 95, 99)
    }
    return panel(title, "s", description, queries)


def traffic() -> list[timeseries.Panel]:
    def requests(by: str, *matchers: str) -> str:
        return f"sum by ({by}) ({rate('llmserve_requests_total', MODEL, *matchers)})"

    failed = requests("model", 'outcome="failed"')
    attempted = requests("model", 'outcome=~"success|failed"')
    prompts = rate("llmserve_prompt_tokens_total", MODEL)
    completions = rate("llmserve_completion_tokens_total", MODEL)
    checked = rate("llmserve_structured_outputs_total", MODEL)
    available = series("llmserve_model_available", MODEL)
    return [
        panel(
            "Requests",
            "reqps",
            "Requests are counted when they end. One that named no served model has only a route.",
            {"{{model}} {{route}}": requests("model, route")},
        ),
        panel(
            "Outcomes",
            "reqps",
            "Refused is the client's error, throttled is a limit, and failed is the server's.",
            {"{{outcome}}": requests("outcome")},
        ),
        panel(
            "Error rate",
            "percentunit",
            "This is the share of failures among the requests that succeeded or failed.",
            # There is no series of failures until the first one.
            {"{{model}}": f"({failed} or 0 * {attempted}) / {attempted}"},
        ),
        panel(
            "Token throughput",
            "suffix: tok/s",
            "Tokens are counted as in `usage`, when a request ends.",
            {
                "{{model}} prompt": f"sum by (model) ({prompts})",
                "{{model}} completion": f"sum by (model) ({completions})",
            },
        ),
        panel(
            "Structured outputs",
            "ops",
            "Constrained choices are counted by the result of verifying them.",
            {"{{model}} {{outcome}}": f"sum by (model, outcome) ({checked})"},
        ),
        panel(
            "Availability",
            "percentunit",
            "This is the share of frontends that have a replica of the model in service.",
            {"{{model}}": f"avg by (model) ({available})"},
        ),
    ]


def teams() -> list[timeseries.Panel]:
    def tokens(kind: str) -> dict[str, str]:
        counted = rate("llmserve_key_tokens_total", MODEL, f'kind="{kind}"')
        return {"{{key_name}}": f"sum by (key_name) ({counted})"}

    outcomes = rate("llmserve_key_requests_total", MODEL)
    return [
        panel(
            "Requests by team",
            "reqps",
            "A team is the keys that have one `name=`. Throttled requests met a limit.",
            {"{{key_name}} {{outcome}}": f"sum by (key_name, outcome) ({outcomes})"},
        ),
        *(
            panel(
                f"{kind.capitalize()} tokens by team",
                "suffix: tok/s",
                "Tokens are counted as in `usage`, when a request ends.",
                tokens(kind),
            )
            for kind in ("prompt", "completion")
        ),
    ]


def latencies() -> list[timeseries.Panel]:
    return [
        latency(
            "Time to first token",
            "It is measured from a request's arrival, so it includes time in queues.",
            "llmserve_time_to_first_token_seconds",
        ),
        latency(
            "Inter-token latency",
            "It is measured between the tokens of one choice.",
            "llmserve_inter_token_latency_seconds",
        ),
        latency(
            "Request duration",
            "It is measured from a successful request's arrival to its end.",
            "llmserve_request_duration_seconds",
        ),
    ]


def frontends() -> list[timeseries.Panel]:
    memory = series("process_resident_memory_bytes")
    return [
        panel(
            "Frontend queue",
            "short",
            "The counts cover all models. Queued requests wait for --max-concurrent-requests.",
            {
                state: f"sum({series(f'llmserve_requests_{state}')})"
                for state in ("running", "queued")
            },
        ),
        panel(
            "Frontend CPU",
            "percentunit",
            "This shows the busiest process. Near 100%, add --workers or frontends.",
            {"{{instance}}": f"max by (instance) ({rate('process_cpu_seconds_total')})"},
        ),
        panel(
            "Frontend memory",
            "bytes",
            "This shows the largest process's resident memory.",
            {"{{instance}}": f"max by (instance) ({memory})"},
        ),
    ]


def vllm() -> list[timeseries.Panel]:
    def now(name: str) -> str:
        return total("model_name", f"vllm:{name}", ENGINE)

    def per_second(name: str) -> str:
        return total("model_name", f"vllm:{name}_total", ENGINE, per_second=True)

    usage = series("vllm:kv_cache_usage_perc", ENGINE)
    waits = rate("vllm:request_queue_time_seconds_bucket", ENGINE)
    hits, lookups = per_second("prefix_cache_hits"), per_second("prefix_cache_queries")
    return [
        panel(
            "Engine queue",
            "short",
            "Running requests are in the batch, and waiting ones are queued for it.",
            {
                "{{model_name}} running": now("num_requests_running"),
                "{{model_name}} waiting": now("num_requests_waiting"),
            },
        ),
        panel(
            "KV cache",
            "percentunit",
            "This is the share of the cache in use, in the fullest engine.",
            {"{{model_name}}": f"max by (model_name) ({usage})"},
        ),
        panel(
            "Prefix cache hits",
            "percentunit",
            "This is the share of prompt tokens that were found in the cache.",
            {"{{model_name}}": f"{hits} / {lookups}"},
        ),
        panel(
            "Engine throughput",
            "suffix: tok/s",
            "Tokens are counted as the engine works, including those that no client received.",
            {
                "{{model_name}} prompt": per_second("prompt_tokens"),
                "{{model_name}} generation": per_second("generation_tokens"),
            },
        ),
        panel(
            "Time in the engine's queue",
            "s",
            "It is measured until a request is first scheduled.",
            {"{{model_name}} p95": f"histogram_quantile(0.95, sum by (model_name, le) ({waits}))"},
        ),
        panel(
            "Preemptions",
            "ops",
            "A request is preempted (taken out of the batch) when the KV cache is full.",
            {"{{model_name}}": per_second("num_preemptions")},
        ),
    ]


def tensorrt_llm() -> list[timeseries.Panel]:
    """These series have only Triton's name for a model, so $model does not apply."""
    blocks = "nv_trt_llm_kv_cache_block_metrics"
    used, capacity = (series(blocks, f'kv_cache_block_type="{kind}"') for kind in ("used", "max"))
    reused = total("model", blocks, 'kv_cache_block_type="reused"', per_second=True)
    return [
        panel(
            "TensorRT-LLM queue",
            "short",
            "Active requests are in the executor, and scheduled ones are in its current batch.",
            {
                f"{{{{model}}}} {kind}": total(
                    "model", "nv_trt_llm_request_metrics", f'request_type="{kind}"'
                )
                for kind in ("active", "scheduled", "waiting")
            },
        ),
        panel(
            "TensorRT-LLM KV cache",
            "percentunit",
            "This is the share of blocks in use, in the fullest engine.",
            {"{{model}}": f"max by (model) ({used} / ignoring (kv_cache_block_type) {capacity})"},
        ),
        panel(
            "TensorRT-LLM prefix reuse",
            "suffix: blocks/s",
            "The backend reports reused blocks but not lookups, so there is no hit rate.",
            {"{{model}}": reused},
        ),
    ]


def gpus() -> list[timeseries.Panel]:
    def of(name: str) -> str:
        return f"max by (gpu_uuid) ({series(f'nv_gpu_{name}')})"

    return [
        panel(
            "GPU utilization",
            "percentunit",
            "This is the share of time in which a kernel ran.",
            {"{{gpu_uuid}}": of("utilization")},
        ),
        panel(
            "GPU memory",
            "percentunit",
            "Engines reserve their KV cache at the start, so this is high even when idle.",
            {"{{gpu_uuid}}": f"{of('memory_used_bytes')} / {of('memory_total_bytes')}"},
        ),
        panel(
            "GPU power",
            "watt",
            "At its limit, a GPU lowers its clocks.",
            {"{{gpu_uuid}}": of("power_usage"), "{{gpu_uuid}} limit": of("power_limit")},
        ),
    ]


def choice(label: str, among: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({among}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .current(VariableOption(text="All", value="$__all"))
    )


def build() -> dashboard.Dashboard:
    board = (
        dashboard.Dashboard("llmserve")
        .uid("llmserve")
        .tags(["llmserve", "triton"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
        )
        # "All" means only the jobs listed, as other programs have `process_*` too.
        .with_variable(choice("job", "llmserve_metrics_source_up"))
        # "All" includes the requests that named no served model.
        .with_variable(choice("model", series("llmserve_model_available")).all_value(".*"))
    )
    rows = {
        "Traffic": traffic(),
        "Latency": latencies(),
        "Teams": teams(),
        "Frontends": frontends(),
        "vLLM": vllm(),
        "TensorRT-LLM (all models)": tensorrt_llm(),
        "GPUs": gpus(),
    }
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for graph in panels:
            board.with_panel(graph)
    return board


if __name__ == "__main__":
    built = build().build()
    # The SDK leaves ids unset, and links to a panel need them.
    for number, graph in enumerate(built.panels, start=1):
        graph.id_val = number
    print(JSONEncoder(sort_keys=True, indent=2).encode(built))
