import http.server
import json
import queue
import threading

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.e2e.harness import KEY, SYNTHETIC, Server, eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_a_request_can_be_followed_from_the_client_to_the_engine():
    spans = queue.Queue()

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for span in (
                ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
            ):
                spans.put(span)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        flags = ("--otlp-endpoint", f"http://127.0.0.1:{collector.server_port}")
        verbose = ("--log-level", "debug", "--tritonserver-log-verbose-level", 1)
        with Server(*SYNTHETIC, *flags, *verbose) as server:
            server.http.headers.update(
                {"x-request-id": "mine", "traceparent": f"00-{TRACE}-{PARENT}-01"}
            )
            assert server.chat("A secret", max_tokens=3).headers["x-request-id"] == "mine"
            eventually(lambda: '{"time"' in server.output)
            output = server.output
        collector.shutdown()

    (line,) = (json.loads(line) for line in output.splitlines() if line.startswith('{"time"'))
    expected = {"request_id": "mine", "trace_id": TRACE, "model": "m", "completion_tokens": 3}
    assert line.items() >= (expected | {"status": 200, "outcome": "success", "key": 1}).items()
    assert "[request id: mine/1]" in output  # Triton logs this.
    assert "m: mine begins" in output  # The engine logs this.
    assert "A secret" not in output
    assert KEY not in output

    span = spans.get_nowait()  # It was sent before the server exited.
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert span.name == "POST /v1/chat/completions"
    assert {a.key: a.value.int_value for a in span.attributes}["gen_ai.usage.output_tokens"] == 3
