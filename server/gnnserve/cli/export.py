"""Writes answers to a Parquet or CSV file, a page at a time."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from gnnserve.cli.spreadsheets import guarded
from gnnserve.errors import ConfigError
from gnnserve_client import Prediction


def export(
    pages: Iterable[Prediction], path: Path, with_labels: bool, advance: Callable[[int], None]
) -> str:
    """The file appears only when it is complete. Returns a line that says what it holds."""
    if (kind := path.suffix.lower()) not in (".parquet", ".csv"):
        raise ConfigError(f"--output must end in .parquet or .csv: {path}")
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    rows, graph_versions, model_versions = 0, set(), set()
    try:
        with ExitStack() as stack:
            file, writer = stack.enter_context(draft.open("wb")), None
            for page in pages:
                table = _table(page, with_labels, flat=kind == ".csv")
                if writer is None:
                    make = pa.csv.CSVWriter if kind == ".csv" else pa.parquet.ParquetWriter
                    writer = stack.enter_context(make(file, table.schema))
                writer.write_table(table)
                rows += len(page)
                graph_versions.add(page.graph_version)
                model_versions.add(page.model_version)
                advance(len(page))
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
    graphs = " to ".join(map(str, sorted({min(graph_versions), max(graph_versions)})))
    models = " and ".join(sorted(model_versions))
    return f"Wrote {rows:,} nodes to {path}: graph version {graphs}, model {models}"


def _table(page: Prediction, with_labels: bool, flat: bool) -> Any:
    """A CSV is `flat`: it has no lists, so it gets a column for each output."""
    columns = {"id": pa.array(page.ids)}
    if with_labels:
        labels, several = page.labels, page._spec._gives_lists
        if several and flat:
            labels, several = [None if each is None else ";".join(each) for each in labels], False
        columns["label"] = pa.array(labels, pa.list_(pa.string()) if several else pa.string())
    outputs = page.outputs.reshape(len(page), math.prod(page.outputs.shape[1:]))
    if flat:
        columns |= {f"output_{at}": pa.array(column) for at, column in enumerate(outputs.T)}
    else:
        columns["outputs"] = pa.FixedSizeListArray.from_arrays(outputs.ravel(), outputs.shape[1])
    if flat:
        columns |= {name: guarded(c) for name, c in columns.items() if c.type == pa.string()}
    return pa.table(columns)
