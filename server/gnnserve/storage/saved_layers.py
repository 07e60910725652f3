"""The layered plan's state in --state-dir, so that a restart need not compute it again.

It is only ever a copy of what can be computed. State that is damaged, is of another format, or
belongs to another model or graph is replaced, and a failure to save it is only a warning.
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

log = logging.getLogger("gnnserve")

_FORMAT = Format("gnnserve-layer-state", 2, "layer state", "It can be computed again")
_FOLDER = "layers"


class SavedState:
    def __init__(self, state_dir: Path, servable: Servable, layout: object) -> None:
        """`layout` is JSON for whatever else decides the arrays' contents."""
        self._root = state_dir / _FOLDER
        self._key = _key(servable, layout)

    def load(self, answers: dict[str, Array]) -> list[Array] | None:
        """The stages' tables, mapped, with `answers` filled in. None if they must be computed."""
        if not self._root.exists():
            return None
        try:
            with Folder.read(self._root, _FORMAT) as folder:
                manifest = folder.manifest
                saved = manifest["answers"]
                if manifest["key"] != self._key or not answers.keys() <= saved.keys():
                    log.info("The state in %s is of another model, graph or setting", self._root)
                    return None
                for name, table in answers.items():
                    table[...] = map_array(folder, saved[name])
                log.info("Reusing the state in %s", self._root)
                return [map_array(folder, name) for name in manifest["stages"]]
        except BundleError as error:
            log.warning("Rebuilding the state: %s", error)
            return None

    def save(self, layer_outputs: Iterable[Array], answers: dict[str, Array]) -> None:
        try:
            with phase("Saving the state"), Folder.write(self._root, _FORMAT) as folder:
                folder.manifest |= {
                    "key": self._key,
                    "stages": [
                        write_array(folder, f"stage-{n}", a) for n, a in enumerate(layer_outputs)
                    ],
                    "answers": {
                        name: write_array(folder, f"answers-{n}", table)
                        for n, (name, table) in enumerate(answers.items())
                    },
                }
        except BundleError as error:
            log.warning("The state was not saved, so the next start will compute it: %s", error)


def _key(servable: Servable, layout: object) -> str:
    bound = servable.bound
    graph = bound.graph
    # The witness's answers stand for a live model's code, which its version cannot hash.
    arrays = [answers.numpy() for answers in bound.answers.values()]
    arrays += [*graph.attribute_arrays, *graph.structure_arrays]
    arrays += [value for value in graph.constants.values() if isinstance(value, np.ndarray)]
    values = {k: v for k, v in graph.constants.items() if not isinstance(v, np.ndarray)}
    facts = [
        _FORMAT.version,
        servable.model_version,
        layout,
        values,
        [a.shape for a in arrays],
    ]
    digest = hashlib.sha256(json.dumps(facts).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
