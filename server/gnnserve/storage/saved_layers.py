"""This module saves the layered plan's state in --state-dir, so that a restart can reuse it.

The layered plan keeps each layer's output for every node. Its state consists of those layer outputs
and the cache of the model's final outputs. The state can always be computed again, so saved state
is simply replaced if it is damaged, has another format, or belongs to another model or graph. A
failure to save the state is only a warning.
"""

import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from gnnserve.errors import BundleError
from gnnserve.graph.kernels import Array
from gnnserve.model.servable import Servable
from gnnserve.progress import phase
from gnnserve.storage.arrays import map_array, write_array
from gnnserve.storage.folder import Folder, Format
from gnnserve_client.wire import DEFAULT_MODEL

log = logging.getLogger("gnnserve")

_FORMAT = Format("gnnserve-layer-state", 2, "layer state", "It can be computed again")


def layers_folder(model_name: str) -> str:
    return "layers" if model_name == DEFAULT_MODEL else f"layers-{model_name}"


class SavedLayers:
    """A `SavedLayers` saves and loads the layered plan's state for one model on one graph."""

    def __init__(self, state_dir: Path, servable: Servable, layout: object) -> None:
        """Compute a hash of the model, the graph and `layout`, which saved state must match.

        `layout` is a JSON value for everything besides the model and the graph that affects the
        arrays, such as the shapes of the layer outputs.
        """
        self._root = state_dir / layers_folder(servable.name)
        self._key = _key(servable, layout)

    def load(self, answers: dict[str, Array]) -> list[Array] | None:
        """Return the saved layer outputs, memory-mapped, and fill the output cache in `answers`.

        Return None if no usable state is saved, in which case the caller must compute it.
        """
        if not self._root.exists():
            return None
        try:
            with Folder.read(self._root, _FORMAT) as folder:
                manifest = folder.manifest
                answer_files = manifest["answers"]
                if manifest["key"] != self._key or not answers.keys() <= answer_files.keys():
                    log.info("The state in %s is of another model, graph or setting", self._root)
                    return None
                for node_type, cache in answers.items():
                    cache[...] = map_array(folder, answer_files[node_type])
                log.info("Reusing the state in %s", self._root)
                return [map_array(folder, name) for name in manifest["stages"]]
        except BundleError as error:
            log.warning("Rebuilding the state: %s", error)
            return None

    def save(self, layer_outputs: Iterable[Array], answers: dict[str, Array]) -> None:
        """Save the layer outputs and the output cache. If that fails, only log a warning."""
        try:
            with phase("Saving the state"), Folder.write(self._root, _FORMAT) as folder:
                folder.manifest |= {
                    "key": self._key,
                    "stages": [
                        write_array(folder, f"stage-{number}", layer_output)
                        for number, layer_output in enumerate(layer_outputs)
                    ],
                    "answers": {
                        node_type: write_array(folder, f"answers-{number}", cache)
                        for number, (node_type, cache) in enumerate(answers.items())
                    },
                }
        except BundleError as error:
            log.warning("The state was not saved, so the next start will compute it: %s", error)


def _key(servable: Servable, layout: object) -> str:
    """Hash everything that the state depends on: the model, the graph and the layout."""
    bound = servable.bound
    graph = bound.graph
    # The hash should change when the model's code changes. If a model is served without a bundle,
    # `model_version` does not cover its code. The model's outputs on a small test graph, the golden
    # sample, are therefore hashed as well, to stand for the code.
    arrays = [answers.numpy() for answers in bound.answers.values()]
    arrays += [*graph.attribute_arrays, *graph.structure_arrays]
    values = {}
    for name, constant in graph.constants.items():
        if isinstance(constant, np.ndarray):
            arrays.append(constant)
        else:
            values[name] = constant
    facts = [
        _FORMAT.version,
        servable.model_version,
        layout,
        values,
        [array.shape for array in arrays],
    ]
    digest = hashlib.sha256(json.dumps(facts).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
