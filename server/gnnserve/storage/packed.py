"""This module converts between a model that can be served and the plain data of its bundle."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
import torch_geometric
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

import gnnserve
from gnnserve.device import CPU
from gnnserve.errors import BundleError, GnnServeError, ModelError, summary
from gnnserve.graph.history import NO_HISTORY, History
from gnnserve.graph.non_finite import NonFinite
from gnnserve.graph.selection import Selection
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model import blueprint
from gnnserve.model.accuracy import TOLERANCE, Outputs, worst_deviation
from gnnserve.model.bound import BoundModel
from gnnserve.model.embedding_tables import append_spare_rows, fill_spare_rows
from gnnserve.model.heads import Head
from gnnserve.model.labelling import Labelling, decided
from gnnserve.model.links import sample_scores
from gnnserve.model.randomness import FROZEN_DROPOUT_ADVICE, has_frozen_dropout
from gnnserve.model.recipe import load_weights, match_precision
from gnnserve.model.runner import DECODERS, Model
from gnnserve.model.servable import Code, Servable
from gnnserve.model.signature import Signature


def _installed_versions() -> dict[str, str]:
    packages = (gnnserve, torch, torch_geometric)
    return {package.__name__: str(package.__version__) for package in packages}


def _format_versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


@dataclass(frozen=True)
class Packed:
    """A `Packed` holds the contents of a bundle as plain data, with no running model.

    Attributes:
        answers: These are the trained model's outputs on `golden_graph`, which is the small graph
            that a rebuilt model is checked on.
        scores: These are each link decoder's scores for some fixed pairs of nodes in
            `golden_graph`. The key is the link's position in the signature's list of links.
        made_with: These are the versions of gnnserve, torch and PyG that packed the model.
        path: This is the bundle's folder, if the contents came from `open_bundle`.
    """

    code: Code
    signature: Signature
    weights: dict[str, Tensor]
    model_version: str
    labellings: dict[Head, Labelling]
    reverses: dict[EdgeType, EdgeType]
    non_finite: frozenset[NonFinite]
    graph: Graph
    golden_graph: Graph
    answers: Outputs
    scores: dict[int, Tensor]
    made_with: dict[str, str] = field(default_factory=_installed_versions)
    path: Path | None = None
    history: History = NO_HISTORY
    feature_names: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, servable: Servable, code: Code, device: torch.device = CPU) -> Self:
        """Collect a bundle's contents from a model that is on `device`.

        This runs the model's link decoders, so no other thread may be running the model.
        """
        bound = servable.bound
        answers_on_device = {name: z.to(device) for name, z in bound.answers.items()}
        scores = sample_scores(bound.model, answers_on_device)
        # Each weight is copied, so that it shares no memory with the model or with another weight.
        # One reason is that safetensors refuses to save weights that share memory, as tied weights
        # do.
        weights = {
            key: weight.to_dense().contiguous().to(CPU, copy=True)
            for key, weight in bound.model.weights().items()
        }
        return cls(
            code=code,
            signature=replace(bound.model.signature, method=code.method),
            weights=weights,
            model_version=servable.model_version,
            labellings=servable.labellings,
            reverses=servable.reverses,
            non_finite=servable.non_finite,
            graph=servable.packed_graph,
            golden_graph=bound.golden_graph,
            answers=bound.answers,
            scores={position: link_scores.cpu() for position, link_scores in scores.items()},
            feature_names=servable.feature_names,
        )

    def construct(self) -> Module:
        """Build the model's module, with untrained weights. Errors are raised as in `restore`.

        No other thread may run any model meanwhile, because `to_hetero` patches the call of every
        torch module while it traces.
        """
        with self._reporting_failures():
            return self.code.recipe.construct(self.graph.nodes, self.graph.edges)

    def restore(self, module: Module) -> Servable:
        """Load the weights into a constructed module, and check that it gives the stored answers.

        Raises:
            ModelError: The module fails, or its answers differ from those of the trained model.
            BundleError: This is raised in place of ModelError if the contents were read from a
                bundle on disk, that is, if `path` is set.
        """
        code = self.code
        with self._reporting_failures():
            function = code.recipe.source.resolve(code.method) if ":" in code.method else None
            model = Model(module, self.signature, function)
            graph = self.graph
            if self.golden_graph is not graph:
                graph = Selection(self.golden_graph, graph, {}).of_graph(graph)
            bound = BoundModel(model, graph, self.golden_graph, self.answers)
            weights = self._add_decoders(model)
            match_precision(module, weights)
            append_spare_rows(model)
            if any(map(is_lazy, module.parameters())):
                # A lazy layer is built during its first run, and building it resets its weights.
                # The model is therefore run once before the trained weights are loaded.
                with torch.random.fork_rng(devices=[]):
                    self._golden_deviation(model)
            load_weights(module, weights)
            fill_spare_rows(model)
            error = self._golden_deviation(model)
            if error > TOLERANCE:
                cause = (
                    "Either build and args make another model, or it has state outside its"
                    " state_dict"
                )
                if has_frozen_dropout(module):
                    cause = FROZEN_DROPOUT_ADVICE
                raise ModelError(
                    f"the rebuilt model's answers differ from the trained model's by {error:.2g}."
                    f" {cause}"
                )
            transforms = {name: transform.resolve() for name, transform in code.transforms.items()}
        return Servable(
            bound,
            decided(self.labellings, bound),
            self.model_version,
            transforms,
            self.reverses,
            self.non_finite,
            lambda: code,
            self.path,
            self.history,
            self.feature_names,
            shared_graph=self.graph,
        )

    def _add_decoders(self, model: Model) -> dict[str, Tensor]:
        """Give a model its separate link decoders, and return the weights that are not theirs."""
        for name, drawn in self.code.decoders.items():
            model.add_decoder(name, blueprint.build(drawn, self.code.recipe.source.resolve))
        prefix = f"{DECODERS}."
        own = {k.removeprefix(prefix): it for k, it in self.weights.items() if k.startswith(prefix)}
        load_weights(model.decoder_modules, own)
        return {key: weight for key, weight in self.weights.items() if not key.startswith(prefix)}

    def _golden_deviation(self, model: Model) -> float:
        """Return how far a model's answers and link scores are from the stored ones, at worst."""
        answer_deviation = worst_deviation(model.run_on(self.golden_graph), self.answers)
        score_deviation = worst_deviation(sample_scores(model, self.answers), self.scores)
        return max(answer_deviation, score_deviation)

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        """Turn any error in the block into a BundleError, or a ModelError if `path` is None."""
        try:
            yield
        except Exception as error:
            if isinstance(error, GnnServeError):
                cause = str(error)
            else:
                cause = f"the rebuilt model fails: {summary(error)}"
            if not self.path:
                raise ModelError(cause) from error
            message = f"cannot load {self.path}: {cause}"
            packed_with = _format_versions(self.made_with)
            installed = _format_versions(_installed_versions())
            if packed_with != installed:
                message += f". It was packed with {packed_with}, and this is {installed}"
            raise BundleError(message) from error
