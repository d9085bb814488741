"""An OpenTelemetry collector on loopback, which decodes what it is sent over gRPC or HTTP."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Collector(service.TraceServiceServicer):
    """Clearing `awake` makes it hold every export until that is set."""

    def __init__(self):
        self.endpoint, self.spans, self.headers, self.bytes = None, [], {}, b""
        self.called, self.awake = threading.Event(), threading.Event()
        self.awake.set()

    def Export(self, request, context):
        self.take(request, context.invocation_metadata())
        return messages.ExportTraceServiceResponse()

    def take(self, request, headers):
        self.called.set()
        self.awake.wait()
        self.headers |= {name.lower(): value for name, value in headers}
        self.bytes += request.SerializeToString()
        self.spans += [
            SimpleNamespace(proto=span, attributes=_plain(span.attributes), resource=_plain(group.resource.attributes))
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]


@contextlib.contextmanager
def collecting(protocol="grpc"):
    collector = Collector()
    with {"grpc": _over_grpc, "http/protobuf": _over_http}[protocol](collector) as collector.endpoint:
        try:
            yield collector
        finally:
            collector.awake.set()


@contextlib.contextmanager
def _over_grpc(collector):
    server = grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(1).wait()


@contextlib.contextmanager
def _over_http(collector):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.take(messages.ExportTraceServiceRequest.FromString(body), self.headers.items())
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        finally:
            server.shutdown()


def _plain(attributes):
    return {each.key: _value(each.value) for each in attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return [_value(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)
