"""The gunicorn worker of `serve`, in which a slow or stalled client holds up nobody else.

Each request has a thread of its own. It holds one of the process's work slots while it runs, and gives the slot up
whenever it has to wait for its client.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gunicorn.util import close_graceful
from gunicorn.workers.gthread import TConn, ThreadWorker

from sciencediscovery.server.clients import ClientSocket
from sciencediscovery.server.slots import WorkSlots


class HttpWorker(ThreadWorker):  # type: ignore[misc]
    """gunicorn's `threads` setting is the number of work slots."""

    def get_thread_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.cfg.worker_connections)  # It starts a thread only when none is idle.

    def run(self) -> None:
        self._slots = WorkSlots(self.cfg.threads)
        super().run()

    def handle(self, conn: TConn) -> Any:
        """Read one request and answer it. The result is false if the connection is to be closed."""
        if not isinstance(conn.sock, ClientSocket):
            conn.sock = ClientSocket(conn.sock)
        conn.sock.expect_headers()
        keep_open = super().handle(conn)
        if not keep_open:
            # This waits up to two seconds for the client to hang up. gunicorn would do it in the thread that accepts.
            # Meanwhile the rest of a refused upload is discarded: if nginx cannot send it, it answers 502 instead.
            close_graceful(conn.sock, max_drain=sys.maxsize)
        return keep_open

    def handle_request(self, req: Any, conn: TConn) -> Any:
        with self._slots.held():
            conn.sock.expect_transfer(while_waiting=self._slots.released)
            try:
                return super().handle_request(req, conn)
            finally:
                conn.sock.expect_headers()
