"""JSON Lines logging to standard output. JSON escaping prevents log injection by user input."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

log = logging.getLogger("evalsvc")
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class _JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "error": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def log_event(event: str, **fields: object) -> None:
    """Log `event` at INFO level, with `fields` as additional JSON fields."""
    log.info(event, extra={"fields": fields})


def configure_logging() -> None:
    """Log evalsvc's events, and the warnings of all libraries, to standard output."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_JsonLinesFormatter())
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)
