"""Things that stand between a client and its server, on loopback."""

import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@contextmanager
def relay(server, replies, *, requests=lambda chunks: chunks, greet=lambda client: None):
    """The URL of a TCP relay. `replies` and `requests` turn the chunks of one connection into those that are passed on.

    The connection is cut when either ends. `greet` may first talk to the client.
    """
    upstream = urlsplit(server.url)

    def pass_on(source, sink, edit):
        with suppress(OSError):
            for chunk in edit(iter(lambda: source.recv(1 << 16), b"")):
                sink.sendall(chunk)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def connect(client):
        with client, socket.create_connection((upstream.hostname, upstream.port)) as onward:
            greet(client)
            threading.Thread(target=pass_on, args=(client, onward, requests), daemon=True).start()
            pass_on(onward, client, replies)

    def accept():
        with suppress(OSError):
            while client := listener.accept()[0]:
                threading.Thread(target=connect, args=(client,), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


@contextmanager
def answering(status, headers, body=b"", *, tls=None):
    """A server with one answer to everything. Its `url` is its address, and `asked` lists the targets of requests."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            server.asked.append(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_HEAD = do_CONNECT = answer  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url, server.asked = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
