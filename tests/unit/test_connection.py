"""Tests slow and unusual clients on a real socket."""

import asyncio
import contextlib
import json
import socket
import ssl
import subprocess

import httpx
import pytest

from llmserve.errors import UsageError
from llmserve.runtime.listener import HttpServer, listen, url_of
from tests.replies import chat_chunks, streamed_text, total
from tests.unit.conftest import Api
from tests.unit.toys import toy_card

BODY = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\n"


@contextlib.asynccontextmanager
async def serving(api, **options):
    with listen("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        async with HttpServer(**options).serving(api.app, listener):
            yield listener


@contextlib.asynccontextmanager
async def sending(listener, data):
    reader, writer = await asyncio.open_connection(*listener.getsockname(), limit=1024)
    with contextlib.closing(writer):
        writer.write(data)
        yield reader


def request(body, head=HEAD):
    content = json.dumps(body).encode()
    return head + b"content-length: %d\r\n\r\n" % len(content) + content


async def test_a_request_that_is_too_slow_or_has_endless_headers(api):
    async def answer(data):
        async with sending(listener, data) as reader:
            return await reader.read()

    async with serving(api, timeout=0.1) as listener:
        cases = [b"", HEAD, request(BODY)[:-1], HEAD + b"x: " + b"a" * 70_000]
        silent, in_head, in_body, large = await asyncio.gather(*map(answer, cases))
    assert silent == b""
    assert in_head == in_body
    assert in_head.startswith(b"HTTP/1.1 408")
    assert b"0.1 s" in in_head
    assert large.startswith(b"HTTP/1.1 431")


def head_of(size, shape):
    head = {
        "one header": b"GET /v1/models HTTP/1.1\r\nconnection: close\r\nx: %b\r\n\r\n",
        "many": b"GET /v1/models HTTP/1.1\r\nconnection: close\r\nx: %b\r\n"
        + b"y: b\r\n" * 10_000
        + b"\r\n",
        "query": b"GET /v1/models?%b HTTP/1.1\r\nconnection: close\r\n\r\n",
    }[shape]
    return head % (b"a" * (size - len(head % b"")))


@pytest.mark.parametrize("shape", ["one header", "many", "query"])
@pytest.mark.parametrize("piece", [10**6, 30_000])
@pytest.mark.parametrize(("size", "status"), [(2**16, 200), (2**16 + 1, 431), (100_000, 431)])
async def test_the_header_limit_is_exact_however_the_bytes_arrive(api, shape, piece, size, status):
    head = head_of(size, shape)
    async with serving(api) as listener:
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        with contextlib.closing(writer):
            reply = asyncio.ensure_future(reader.readline())
            for start in range(0, size, piece):
                if not reply.done():
                    writer.write(head[start : start + piece])
                    await asyncio.wait([reply], timeout=0.02)
            assert (await reply).startswith(b"HTTP/1.1 %d" % status)


async def test_a_body_does_not_count_as_headers_but_endless_trailers_do(api):
    padded = json.dumps(BODY).encode() + b" " * 100_000
    chunked = HEAD + b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n" % (len(padded), padded)
    async with serving(api) as listener:
        async with sending(listener, chunked + b"\r\nGET /v1/mod") as reader:
            assert (await reader.readline()).startswith(b"HTTP/1.1 200")
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        with contextlib.closing(writer):
            writer.write(chunked + b"x: ")
            reply = asyncio.ensure_future(reader.readline())
            for _ in range(20):
                if not reply.done():
                    writer.write(b"a" * 30_000)
                    await asyncio.wait([reply], timeout=0.05)
            assert (await reply).startswith(b"HTTP/1.1 431")


async def test_a_client_that_falls_behind_loses_nothing_and_one_that_stops_is_dropped():
    api = Api(toy_card(context_length=10**6))
    text = "".join(map(str, range(1200)))
    api.backend.replies = ["x" * 100_000, text]
    async with serving(api, timeout=0.5) as listener, sending(listener, request(BODY)):
        while not api.backend.cancelled:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert total(api.metrics.expose(), "llmserve_requests_total", outcome="disconnected") == 1

        async with (
            httpx.AsyncClient(base_url=url_of(listener), verify=False) as client,
            client.stream("POST", "/v1/chat/completions", json=BODY) as response,
        ):
            await asyncio.sleep(0.2)
            await response.aread()
    chunks = chat_chunks(response)
    assert streamed_text(chunks) == text
    assert len(chunks) == len(text) + 2


async def test_a_slow_reader_and_a_stray_line_end_are_not_cut_off():
    api = Api(toy_card(context_length=10**6))
    api.backend.replies = ["x" * 2000]
    async with serving(api, timeout=0.3) as listener:
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(listener.getsockname())
        reader, writer = await asyncio.open_connection(sock=client, limit=4096)
        with contextlib.closing(writer):
            writer.write(request(BODY))
            received = await reader.read(1)
            writer.write(b"\r\n")
            while b"[DONE]" not in received[-100:]:
                received += await reader.read(8192)
                assert not reader.at_eof()
                await asyncio.sleep(0.015)


async def test_tls_and_a_renewed_certificate(api, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -addext".split()  # noqa: SIM905
    command += ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]

    def issue():
        subprocess.run(command, check=True, capture_output=True)
        return ssl.create_default_context(cafile=certificate)

    async def ask(trust):
        async with httpx.AsyncClient(base_url=url_of(listener, "https"), verify=trust) as client:
            return streamed_text(chat_chunks(await client.post("/v1/chat/completions", json=BODY)))

    first, server = issue(), HttpServer(certificate=certificate, key=key)
    with pytest.raises(UsageError, match="--tls-key"):
        HttpServer(certificate=certificate).check_certificate()
    with listen("127.0.0.1", 0) as listener:
        async with server.serving(api.app, listener):
            assert await ask(first) == "Hello"
            second = issue()
            server.check_certificate()
            key.write_text("")
            with pytest.raises(UsageError, match="--tls-key"):
                server.check_certificate()
            assert await ask(second) == "Hello"
            with pytest.raises(httpx.ConnectError):
                await ask(first)
