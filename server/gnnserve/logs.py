"""This module writes the `gnnserve` logger's records to standard error, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

from rich.console import Console

log = logging.getLogger("gnnserve")
console = Console(stderr=True)


class _Handler(logging.Handler):
    """This handler writes through the console, so that a record appears above any progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        console.out(self.format(record), highlight=False)


class _JsonFormatter(logging.Formatter):
    """This formatter makes a record one line of JSON, with any `extra={"fields": ...}` included."""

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


def show_logs(log_format: str, level: str, *, all_loggers: bool) -> None:
    """Write the log to standard error, in the given format and from the given level up.

    With `all_loggers`, other libraries' log records and Python's warnings are written in the same
    form. The command line uses that option, because it shares its process with no user's program.
    """
    if log_format == "json":
        _handler.setFormatter(_JsonFormatter())
    else:
        _handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    log.setLevel(level.upper())
    if all_loggers:
        logging.getLogger().addHandler(_handler)
        logging.captureWarnings(True)
    else:
        log.addHandler(_handler)


def logs_are_json() -> bool:
    return isinstance(_handler.formatter, _JsonFormatter)
