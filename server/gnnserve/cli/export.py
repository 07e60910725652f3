"""This module writes predictions to a Parquet or CSV file.

The predictions arrive and are written in *pages*, each of which holds the answers for some of the
nodes.
"""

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
    """Write the pages to `path`, and return a line that says what the file holds.

    The file appears only when it is complete. `advance` is called with each page's number of nodes.

    Raises:
        ConfigError: The path has an unknown suffix, or cannot be written.
    """
    suffix = path.suffix.lower()
    if suffix not in (".parquet", ".csv"):
        raise ConfigError(f"--output must end in .parquet or .csv: {path}")
    if suffix == ".csv":
        make_table = _csv_table
        make_writer = pa.csv.CSVWriter
    else:
        make_table = _parquet_table
        make_writer = pa.parquet.ParquetWriter

    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    num_rows = 0
    graph_versions = set()
    model_versions = set()
    try:
        with ExitStack() as stack:
            file = stack.enter_context(temporary.open("wb"))
            writer = None
            for page in pages:
                table = make_table(page, with_labels)
                if writer is None:
                    writer = stack.enter_context(make_writer(file, table.schema))
                writer.write_table(table)
                num_rows += len(page)
                graph_versions.add(page.graph_version)
                model_versions.add(page.model_version)
                advance(len(page))
        temporary.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()

    oldest = min(graph_versions)
    newest = max(graph_versions)
    graphs = str(oldest) if oldest == newest else f"{oldest} to {newest}"
    models = " and ".join(sorted(model_versions))
    return f"Wrote {num_rows:,} nodes to {path}: graph version {graphs}, model {models}"


def _parquet_table(page: Prediction, with_labels: bool) -> Any:
    """Return a page as an Arrow table in which each node's outputs are one list."""
    columns = {"id": pa.array(page.ids)}
    if with_labels:
        label_type = pa.list_(pa.string()) if page._spec._reader.gives_lists else pa.string()
        columns["label"] = pa.array(page.labels, label_type)
    outputs = _output_matrix(page)
    columns["outputs"] = pa.FixedSizeListArray.from_arrays(outputs.ravel(), outputs.shape[1])
    return pa.table(columns)


def _csv_table(page: Prediction, with_labels: bool) -> Any:
    """Return a page as an Arrow table without lists, which a CSV cannot hold.

    Each output gets a column of its own, and a node's several labels are joined by semicolons.
    """
    columns = {"id": pa.array(page.ids)}
    if with_labels:
        labels = page.labels
        if page._spec._reader.gives_lists:
            labels = [None if names is None else ";".join(names) for names in labels]
        columns["label"] = pa.array(labels, pa.string())
    for number, values in enumerate(_output_matrix(page).T):
        columns[f"output_{number}"] = pa.array(values)
    for name, column in columns.items():
        if column.type == pa.string():
            columns[name] = guarded(column)
    return pa.table(columns)


def _output_matrix(page: Prediction) -> Any:
    """Return a page's outputs with one flat row for each node."""
    return page.outputs.reshape(len(page), math.prod(page.outputs.shape[1:]))
