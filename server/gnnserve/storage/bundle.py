"""This module writes and reads bundles.

A bundle holds a model, its graph, and a golden sample: the trained model's answers on a small
graph, against which the rebuilt model is checked. The manifest calls that small graph "witness".

docs/formats.md gives the format. Every released version of it must stay readable.
"""

import json
import mmap
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from gnnserve.graph.history import NO_HISTORY, History, Position, Receipt
from gnnserve.graph.non_finite import NonFinite, find_non_finite
from gnnserve.graph.schema import lacking_attributes, schema_conflict
from gnnserve.graph.store import NODE, EdgeType, Graph, store_key_from_json
from gnnserve.model.labelling import Labelling
from gnnserve.model.preprocessing import Transform, find_reverses
from gnnserve.model.recipe import Recipe
from gnnserve.model.servable import Code, Servable
from gnnserve.model.signature import Signature
from gnnserve.model.source import Source
from gnnserve.storage.arrays import map_array, map_graph, write_array, write_graph
from gnnserve.storage.folder import Folder, Format
from gnnserve.storage.packed import Packed

BUNDLE = Format("gnnserve-bundle", 5, "bundle", "Copy or pack the bundle again")

_WEIGHTS = "weights.safetensors"
_REQUESTS = "requests.jsonl"
_SOURCE = "source/"


def open_bundle(path: Path, copy: int = 0) -> Packed:
    """Check a bundle's files and read them, without running any of the bundle's code.

    `copy` is a number that tells apart several imports of the bundle's code, and is stored as
    `Source.copy`. Imports with different numbers do not share their global variables.

    Raises:
        BundleError: `path` is not a bundle, is damaged, or has a newer format.
    """
    with Folder.read(path, BUNDLE) as folder:
        return replace(read_bundle(folder, copy), path=path.absolute())


def load_bundle(path: Path, copy: int = 0) -> Servable:
    """Open a bundle, build its model, and check the model against the golden sample.

    Raises:
        BundleError: The bundle cannot be opened, or its model fails or gives different answers.
    """
    packed = open_bundle(path, copy)
    return packed.restore(packed.construct())


def write_bundle(folder: Folder, packed: Packed) -> None:
    """Write a bundle's files into a folder from `Folder.write`, and fill in its manifest."""
    recipe = packed.code.recipe
    _write_source(folder, _SOURCE, recipe.source)
    with folder.create(_WEIGHTS) as file:
        file.write(safetensors.torch.save(packed.weights))

    graph = write_graph(folder, "graph", packed.graph)
    golden_graph = None
    if packed.golden_graph is not packed.graph:
        golden_graph = write_graph(folder, "witness", packed.golden_graph)

    outputs: dict[str, dict[str, Any]] = {}
    for number, (node_type, answers) in enumerate(packed.answers.items()):
        outputs[node_type] = {"answers": write_array(folder, f"answers-{number}", answers.numpy())}
    heads = []
    for head, labelling in packed.labellings.items():
        if packed.signature.heads:
            heads.append(asdict(labelling))
        else:
            outputs[head.node_type] |= asdict(labelling)
    scores = [
        write_array(folder, f"scores-{number}", link_scores.numpy())
        for number, link_scores in packed.scores.items()
    ]

    transforms = {}
    for number, (node_type, transform) in enumerate(packed.code.transforms.items()):
        prefix = f"transform-{number}/"
        _write_source(folder, prefix, transform.source)
        transforms[node_type] = {"function": transform.reference, "source": prefix}

    # A snapshot's graph may have gained a NaN since packing, or may have lost its last one.
    non_finite = packed.non_finite | find_non_finite(packed.graph)

    folder.manifest |= {
        "made_with": packed.made_with,
        "model": {
            "version": packed.model_version,
            "build": recipe.build,
            "args": recipe.args,
            "signature": packed.signature.to_json(),
            "decoders": packed.code.decoders,
        },
        "graph": graph,
        "witness": golden_graph,
        "outputs": outputs,
        "heads": heads,
        "scores": scores,
        "transforms": transforms,
        "reverses": list(packed.reverses.items()),
        "non_finite": sorted(non_finite, key=str),
        "feature_names": packed.feature_names,
        "offsets": dict(packed.history.positions),
    }
    if packed.history is not NO_HISTORY:
        with folder.create(_REQUESTS) as file:
            for (request_id, digest, version), time in packed.history.receipts():
                file.write(json.dumps([request_id, digest.hex(), version, time]).encode() + b"\n")


def read_bundle(folder: Folder, copy: int = 0) -> Packed:
    """Read the bundle in an open folder, and map its arrays into memory.

    `copy` is a number that tells apart several imports of the bundle's code, as in `open_bundle`.

    A malformed manifest raises errors such as KeyError, which `Folder.read` reports as damage.
    """
    manifest = _upgraded(folder.manifest)
    model = manifest["model"]

    def read_tensor(name: str) -> torch.Tensor:
        return torch.from_numpy(map_array(folder, name))

    graph = map_graph(folder, manifest["graph"])
    outputs = manifest["outputs"]
    answers = {name: read_tensor(entry["answers"]) for name, entry in outputs.items()}
    golden_graph = map_graph(folder, manifest["witness"]) if manifest["witness"] else graph
    if schema_conflict(golden_graph, graph, ids=False) or lacking_attributes(graph, golden_graph):
        raise ValueError("the graph and its golden sample have different schemas")
    signature = Signature.from_json(model["signature"])

    # A bundle from before format version 3 has neither "transforms" nor "reverses" in its manifest,
    # so both default to empty.
    transforms = {
        node_type: Transform(_read_source(folder, entry["source"], copy), entry["function"])
        for node_type, entry in manifest.get("transforms", {}).items()
    }
    stored_reverses = {
        EdgeType(*edge_type): EdgeType(*reverse)
        for edge_type, reverse in manifest.get("reverses", ())
    }
    # A bundle from before format version 4 does not say whether its outputs are probabilities, so
    # "probabilities" may be missing, and is then None.
    entries = manifest["heads"] if signature.heads else outputs.values()
    labellings = {
        head: Labelling(tuple(entry["classes"]), entry["activation"], entry.get("probabilities"))
        for head, entry in zip(signature.heads_for(answers), entries, strict=True)
    }
    recipe = Recipe(_read_source(folder, _SOURCE, copy), model["build"], model["args"])
    return Packed(
        code=Code(recipe, signature.method, transforms, dict(model.get("decoders", {}))),
        signature=signature,
        weights=safetensors.torch.load(folder.file(_WEIGHTS).read_bytes()),
        model_version=model["version"],
        labellings=labellings,
        reverses=find_reverses(stored_reverses, graph),
        non_finite=_read_non_finite(manifest, graph),
        graph=graph,
        golden_graph=golden_graph,
        answers=answers,
        scores={number: read_tensor(file) for number, file in enumerate(manifest["scores"])},
        made_with=dict(manifest["made_with"]),
        history=_read_history(folder),
        feature_names=_read_feature_names(manifest, graph),
    )


def _read_feature_names(manifest: dict[str, Any], graph: Graph) -> dict[str, tuple[str, ...]]:
    found = {}
    for node_type, names in manifest.get("feature_names", {}).items():
        if len(names) != graph.nodes[node_type].attributes["x"][0].size:
            raise ValueError(f"the feature names of {node_type!r} are not one for each column")
        found[node_type] = tuple(map(str, names))
    return found


def _read_history(folder: Folder) -> History:
    """Read a snapshot's offsets, and map its receipts. Any other bundle has neither."""
    positions = {
        source: Position(int(offset), int(version))
        for source, (offset, version) in folder.manifest.get("offsets", {}).items()
    }
    if not folder.manifest["files"].get(_REQUESTS, {}).get("bytes"):
        return History(positions)
    with folder.file(_REQUESTS).open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def receipts() -> Iterator[tuple[Receipt, float]]:
        mapped.seek(0)
        for line in iter(mapped.readline, b""):
            request_id, digest, version, time = json.loads(line)
            yield Receipt(request_id, bytes.fromhex(digest), version), time

    return History(positions, receipts)


def _read_non_finite(manifest: dict[str, Any], graph: Graph) -> frozenset[NonFinite]:
    if "non_finite" not in manifest:  # A bundle from before format version 4 has no such list.
        return find_non_finite(graph)
    entries = set()
    for type_name, attribute, value in manifest["non_finite"]:
        entries.add(NonFinite(store_key_from_json(type_name), attribute, value))
    return frozenset(entries)


def _write_source(folder: Folder, prefix: str, source: Source) -> None:
    for name, text in source.files.items():
        with folder.create(prefix + name) as file:
            file.write(text.encode())


def _read_source(folder: Folder, prefix: str, copy: int) -> Source:
    files = {}
    for name in folder.manifest["files"]:
        if name.startswith(prefix):
            files[name.removeprefix(prefix)] = folder.file(name).read_bytes().decode()
    return Source(files, copy)


def _upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert a manifest of format version 1 to the newer layout. Return any other unchanged.

    Version 1 has only one node type, and no link scores.
    """
    if manifest["format_version"] > 1:
        return manifest
    output = {
        "classes": manifest["model"]["classes"],
        "activation": manifest["model"]["activation"],
        "answers": manifest["answers"],
    }
    return manifest | {"outputs": {NODE: output}, "scores": []}
