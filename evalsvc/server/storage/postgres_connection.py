"""A PostgreSQL connection that detects an unresponsive server.

A stopped server ignores `statement_timeout`, and a fixed client-side timeout would also abort
migrations, large deletions and lock waits. So a slow statement continues for as long as the server
responds on a second connection.
"""

import time
from contextlib import closing
from typing import Any, override

import psycopg
from psycopg.abc import PQGen
from psycopg.errors import ConnectionTimeout

_PROBE_INTERVAL_SECONDS = 5


class MonitoredConnection(psycopg.Connection):
    """Closes itself and raises `ConnectionTimeout` if the server stops responding."""

    _is_probe = False

    @override
    def wait[T](self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self._monitor_operation(gen), *args, **kwargs)
        except ConnectionTimeout:
            self.close()  # a rollback would block too
            raise

    def _monitor_operation[T](self, operation: PQGen[T]) -> PQGen[T]:
        """Delegate to `operation`, which psycopg resumes periodically even without socket I/O."""
        probed_at = time.monotonic()
        try:
            awaited_events = next(operation)
            while True:
                ready_events = yield awaited_events
                if not ready_events and time.monotonic() - probed_at > _PROBE_INTERVAL_SECONDS:
                    self._probe_server()
                    probed_at = time.monotonic()
                awaited_events = operation.send(ready_events)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def _probe_server(self) -> None:
        if self._is_probe:
            raise ConnectionTimeout("the server did not respond to a query")
        try:
            with closing(self.connect(self.info.dsn, password=self.info.password)) as probe:
                probe._is_probe = True
                probe.execute("SELECT 1")  # PgBouncer accepts connections without its server
        except ConnectionTimeout:
            raise
        except psycopg.OperationalError:
            pass  # an error such as "too many clients" is a response
