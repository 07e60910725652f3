"""The bundle: a model, its graph, and the trained model's answers to check them by.

docs/formats.md gives the format. Every released version of it must stay readable.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch_geometric
from torch.nn.parameter import is_lazy

import gnnserve
from gnnserve.errors import BundleError, GnnServeError, ModelError, summary
from gnnserve.graph.store import NODE
from gnnserve.model.accuracy import TOLERANCE, worst_deviation
from gnnserve.model.fitting import Fit
from gnnserve.model.recipe import Recipe, load_weights, match_precision, weights_of
from gnnserve.model.runner import Model
from gnnserve.model.servable import Labelling, Servable
from gnnserve.model.signature import Signature
from gnnserve.model.source import Source
from gnnserve.storage.arrays import read_array, read_graph, write_array, write_graph
from gnnserve.storage.folder import Folder, Format

BUNDLE = Format("gnnserve-bundle", 2, "bundle", "Copy or pack the bundle again")

_WEIGHTS = "weights.safetensors"
_SOURCE = "source/"


def load_bundle(path: Path) -> Servable:
    """Check a bundle, build its model and replay its answers. Raises BundleError."""
    with Folder.read(path, BUNDLE) as folder:
        try:
            return read_bundle(folder)
        except ModelError as error:
            then, now = (
                ", ".join(map(" ".join, versions.items()))
                for versions in (folder.manifest["made_with"], _versions())
            )
            changed = f". It was packed with {then}, and this is {now}" if then != now else ""
            raise BundleError(f"cannot load {path}: {error}{changed}") from error


def write_bundle(folder: Folder, servable: Servable, recipe: Recipe) -> None:
    fit = servable.fit
    for name, text in recipe.source.files.items():
        with folder.create(_SOURCE + name) as file:
            file.write(text.encode())
    with folder.create(_WEIGHTS) as file:
        # Cloned, as safetensors refuses tied weights.
        weights = weights_of(fit.model.module).items()
        file.write(
            safetensors.torch.save({k: w.to_dense().contiguous().clone() for k, w in weights})
        )
    folder.manifest |= {
        "made_with": _versions(),
        "model": {
            "version": servable.model_version,
            "build": recipe.build,
            "args": recipe.args,
            "signature": asdict(fit.model.signature),
        },
        "graph": write_graph(folder, "graph", fit.graph),
        "witness": None
        if fit.witness is fit.graph
        else write_graph(folder, "witness", fit.witness),
        "outputs": {
            name: asdict(servable.labellings[name])
            | {"answers": write_array(folder, f"answers-{number}", answers.numpy())}
            for number, (name, answers) in enumerate(fit.answers.items())
        },
        "scores": [write_array(folder, f"scores-{n}", s.numpy()) for n, s in fit.scores().items()],
    }


def read_bundle(folder: Folder) -> Servable:
    """Raises ModelError if the model that results is not the one that was packed."""
    manifest, entry = _upgraded(folder.manifest), folder.manifest["model"]
    source = Source(
        {
            name.removeprefix(_SOURCE): (folder.contents / name).read_bytes().decode()
            for name in manifest["files"]
            if name.startswith(_SOURCE)
        }
    )
    graph = read_graph(folder, manifest["graph"])
    witness = read_graph(folder, manifest["witness"]) if manifest["witness"] else graph
    outputs = manifest["outputs"]
    answers = {k: torch.from_numpy(read_array(folder, v["answers"])) for k, v in outputs.items()}
    scores = [torch.from_numpy(read_array(folder, name)) for name in manifest["scores"]]
    signature = Signature.from_json(entry["signature"])
    weights = safetensors.torch.load((folder.contents / _WEIGHTS).read_bytes())

    module = Recipe(source, entry["build"], entry["args"]).construct(graph.nodes, graph.edges)
    function = source.resolve(signature.method) if ":" in signature.method else None
    fit = Fit(Model(module, signature, function), graph, witness, answers)

    def replay() -> float:
        error = worst_deviation(fit.model.run_on(witness), answers)
        return max(error, worst_deviation(fit.scores(), dict(enumerate(scores))))

    try:
        match_precision(module, weights)
        if any(map(is_lazy, module.parameters())):
            # Build the lazy layers first: building one resets whatever was loaded into it.
            with torch.random.fork_rng(devices=[]):
                replay()
        load_weights(module, weights)
        error = replay()
    except GnnServeError:
        raise
    except Exception as failure:
        raise ModelError(f"the rebuilt model fails: {summary(failure)}") from failure
    if error > TOLERANCE:
        raise ModelError(
            f"the rebuilt model's answers differ from the trained model's by {error:.2g}. Either"
            " build and args make another model, or it has state outside its state_dict"
        )
    labellings = {k: Labelling(tuple(v["classes"]), v["activation"]) for k, v in outputs.items()}
    return Servable(fit, labellings, entry["version"])


def _upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had one node type and no links."""
    if manifest["format_version"] > 1:
        return manifest
    output = {key: manifest["model"][key] for key in ("classes", "activation")}
    return manifest | {"outputs": {NODE: output | {"answers": manifest["answers"]}}, "scores": []}


def _versions() -> dict[str, str]:
    return {each.__name__: str(each.__version__) for each in (gnnserve, torch, torch_geometric)}
