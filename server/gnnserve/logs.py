"""Writes the `gnnserve` logger to standard error, for people or as JSON."""

import json
import logging
from datetime import UTC, datetime

from rich.console import Console

log = logging.getLogger("gnnserve")
console = Console(stderr=True)


class _Handler(logging.Handler):
    """Writes above any progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        console.out(self.format(record), highlight=False)


class _JsonFormatter(logging.Formatter):
    """One object a line, which also holds what was logged as `extra={"fields": ...}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


_handler = _Handler()


def show_logs(log_format: str, level: str, *, everyones: bool) -> None:
    """With `everyones`, other libraries' warnings take the same form. That suits a command."""
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T")
    _handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    log.setLevel(level.upper())
    (logging.getLogger() if everyones else log).addHandler(_handler)
    if everyones:
        logging.captureWarnings(True)


def logs_are_json() -> bool:
    return isinstance(_handler.formatter, _JsonFormatter)
