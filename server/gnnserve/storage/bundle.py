"""The bundle: a model, its graph, and the trained model's answers to check them by.

docs/formats.md gives the format. Every released version of it must stay readable.
"""

from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
import torch_geometric

import gnnserve
from gnnserve.errors import BundleError, GnnServeError, ModelError, summary
from gnnserve.model.accuracy import TOLERANCE, deviation
from gnnserve.model.fitting import Fit
from gnnserve.model.recipe import Recipe, weights_of
from gnnserve.model.runner import Model
from gnnserve.model.servable import Labelling, Servable
from gnnserve.model.signature import Signature
from gnnserve.model.source import Source
from gnnserve.storage.arrays import read_array, read_graph, write_array, write_graph
from gnnserve.storage.folder import Folder, Format

BUNDLE = Format("gnnserve-bundle", 1, "bundle", "Copy or pack the bundle again")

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
            "classes": servable.labelling.classes,
            "activation": servable.labelling.activation,
        },
        "graph": write_graph(folder, "graph", fit.graph),
        "witness": None
        if fit.witness is fit.graph
        else write_graph(folder, "witness", fit.witness),
        "answers": write_array(folder, "answers", fit.answers.numpy()),
    }


def read_bundle(folder: Folder) -> Servable:
    """Raises ModelError if the model that results is not the one that was packed."""
    manifest, entry = folder.manifest, folder.manifest["model"]
    source = Source(
        {
            name.removeprefix(_SOURCE): (folder.contents / name).read_bytes().decode()
            for name in manifest["files"]
            if name.startswith(_SOURCE)
        }
    )
    graph = read_graph(folder, manifest["graph"])
    witness = read_graph(folder, manifest["witness"]) if manifest["witness"] else graph
    answers = torch.from_numpy(read_array(folder, manifest["answers"]))
    signature = Signature(**entry["signature"] | {"tables": tuple(entry["signature"]["tables"])})
    weights = safetensors.torch.load((folder.contents / _WEIGHTS).read_bytes())

    module = Recipe(source, entry["build"], entry["args"]).construct()
    function = source.resolve(signature.method) if ":" in signature.method else None
    model = Model(module, signature, function)
    try:
        model.load(weights, witness)
        error = deviation(model.run_on(witness), answers)
    except GnnServeError:
        raise
    except Exception as failure:
        raise ModelError(f"the rebuilt model fails: {summary(failure)}") from failure
    if error > TOLERANCE:
        raise ModelError(
            f"the rebuilt model's answers differ from the trained model's by {error:.2g}. Either"
            " build and args make another model, or it has state outside its state_dict"
        )
    labelling = Labelling(tuple(entry["classes"]), entry["activation"])
    return Servable(Fit(model, graph, witness, answers), labelling, entry["version"])


def _versions() -> dict[str, str]:
    return {each.__name__: str(each.__version__) for each in (gnnserve, torch, torch_geometric)}
