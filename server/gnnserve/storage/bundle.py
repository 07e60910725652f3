"""The bundle: a model, its graph, and the trained model's answers to check them by.

docs/formats.md gives the format. Every released version of it must stay readable.
"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from gnnserve.graph.schema import schema
from gnnserve.graph.store import NODE, EdgeType
from gnnserve.model.labelling import Labelling
from gnnserve.model.preprocessing import Transform, find_reverses
from gnnserve.model.recipe import Recipe
from gnnserve.model.servable import Code, Servable
from gnnserve.model.signature import Signature
from gnnserve.model.source import Source
from gnnserve.storage.arrays import map_array, map_graph, write_array, write_graph
from gnnserve.storage.folder import Folder, Format
from gnnserve.storage.packed import Packed

BUNDLE = Format("gnnserve-bundle", 4, "bundle", "Copy or pack the bundle again")

_WEIGHTS = "weights.safetensors"
_SOURCE = "source/"


def open_bundle(path: Path, copy: int = 0) -> Packed:
    """Check a bundle, and run none of its code. `copy` is its `Source`'s. Raises BundleError."""
    with Folder.read(path, BUNDLE) as folder:
        return replace(read_bundle(folder, copy), path=path.absolute())


def load_bundle(path: Path) -> Servable:
    """Check a bundle, build its model and replay its answers. Raises BundleError."""
    packed = open_bundle(path)
    return packed.restore(packed.construct())


def write_bundle(folder: Folder, packed: Packed) -> None:
    def write_source(prefix: str, source: Source) -> str:
        for name, text in source.files.items():
            with folder.create(prefix + name) as file:
                file.write(text.encode())
        return prefix

    recipe = packed.code.recipe
    write_source(_SOURCE, recipe.source)
    with folder.create(_WEIGHTS) as file:
        file.write(safetensors.torch.save(packed.weights))
    folder.manifest |= {
        "made_with": packed.made_with,
        "model": {
            "version": packed.model_version,
            "build": recipe.build,
            "args": recipe.args,
            "signature": asdict(packed.signature),
        },
        "graph": write_graph(folder, "graph", packed.graph),
        "witness": None
        if packed.golden_graph is packed.graph
        else write_graph(folder, "witness", packed.golden_graph),
        "outputs": {
            name: asdict(packed.labellings[name])
            | {"answers": write_array(folder, f"answers-{number}", answers.numpy())}
            for number, (name, answers) in enumerate(packed.answers.items())
        },
        "scores": [write_array(folder, f"scores-{n}", s.numpy()) for n, s in packed.scores.items()],
        "transforms": {
            name: {
                "function": it.reference,
                "source": write_source(f"transform-{number}/", it.source),
            }
            for number, (name, it) in enumerate(packed.code.transforms.items())
        },
        "reverses": list(packed.reverses.items()),
    }


def read_bundle(folder: Folder, copy: int = 0) -> Packed:
    manifest, entry = _upgraded(folder.manifest), folder.manifest["model"]

    def read_source(prefix: str) -> Source:
        names = [name for name in manifest["files"] if name.startswith(prefix)]
        texts = (folder.file(name).read_bytes().decode() for name in names)
        return Source({n.removeprefix(prefix): t for n, t in zip(names, texts, strict=True)}, copy)

    def read_tensor(name: str) -> torch.Tensor:
        return torch.from_numpy(map_array(folder, name))

    graph, outputs = map_graph(folder, manifest["graph"]), manifest["outputs"]
    golden_graph = map_graph(folder, manifest["witness"]) if manifest["witness"] else graph
    if schema(golden_graph, ids=False) != schema(graph, ids=False):
        raise ValueError("the graph and its witness have different schemas")
    signature = Signature.from_json(entry["signature"])
    transforms = {
        name: Transform(read_source(each["source"]), each["function"])
        for name, each in manifest.get("transforms", {}).items()
    }
    reverses = {EdgeType(*a): EdgeType(*b) for a, b in manifest.get("reverses", ())}
    labellings = {  # Before version 4, a bundle did not say whether its outputs are probabilities.
        name: Labelling(tuple(each["classes"]), each["activation"], each.get("probabilities"))
        for name, each in outputs.items()
    }
    return Packed(
        Code(
            Recipe(read_source(_SOURCE), entry["build"], entry["args"]),
            signature.method,
            transforms,
        ),
        signature,
        safetensors.torch.load(folder.file(_WEIGHTS).read_bytes()),
        entry["version"],
        labellings,
        find_reverses(reverses, graph),  # before version 3, none were stored
        graph,
        golden_graph,
        {name: read_tensor(each["answers"]) for name, each in outputs.items()},
        dict(enumerate(map(read_tensor, manifest["scores"]))),
        dict(manifest["made_with"]),
    )


def _upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had one node type and no links."""
    if manifest["format_version"] > 1:
        return manifest
    output = {key: manifest["model"][key] for key in ("classes", "activation")}
    return manifest | {"outputs": {NODE: output | {"answers": manifest["answers"]}}, "scores": []}
