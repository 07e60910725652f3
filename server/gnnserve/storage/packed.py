"""What a bundle holds, as plain data: taken from a model, or made into one again."""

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
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model.accuracy import TOLERANCE, Outputs, worst_deviation
from gnnserve.model.bound import BoundModel
from gnnserve.model.labelling import Labelling, decided
from gnnserve.model.links import sample_scores
from gnnserve.model.recipe import load_weights, match_precision, weights_of
from gnnserve.model.runner import Model
from gnnserve.model.servable import Code, Servable
from gnnserve.model.signature import Signature


def _versions() -> dict[str, str]:
    return {each.__name__: str(each.__version__) for each in (gnnserve, torch, torch_geometric)}


@dataclass(frozen=True)
class Packed:
    code: Code
    signature: Signature
    weights: dict[str, Tensor]
    model_version: str
    labellings: dict[str, Labelling]
    reverses: dict[EdgeType, EdgeType]
    graph: Graph
    golden_graph: Graph
    answers: Outputs  # the trained model's, on the witness
    scores: dict[int, Tensor]  # of some of the witness's pairs, for each link
    made_with: dict[str, str] = field(default_factory=_versions)
    path: Path | None = None

    @classmethod
    def of(cls, servable: Servable, code: Code, device: torch.device = CPU) -> Self:
        """It runs the model's decoders, which are on `device`."""
        bound = servable.bound
        scores = sample_scores(
            bound.model, {name: z.to(device) for name, z in bound.answers.items()}
        )
        weights = weights_of(bound.model.module).items()
        return cls(
            code,
            replace(bound.model.signature, method=code.method),
            # Copied also because safetensors refuses tied weights.
            {key: each.to_dense().contiguous().to(CPU, copy=True) for key, each in weights},
            servable.model_version,
            servable.labellings,
            servable.reverses,
            bound.graph,
            bound.golden_graph,
            bound.answers,
            {at: each.cpu() for at, each in scores.items()},
        )

    def construct(self) -> Module:
        """No other thread may run a model meanwhile: to_hetero patches every module's call."""
        with self._blamed():
            return self.code.recipe.construct(self.graph.nodes, self.graph.edges)

    def restore(self, module: Module) -> Servable:
        """Load the weights into a constructed module, and prove it by the witness.

        Raises:
            ModelError: It is not the model that was packed. For one with a `path`, BundleError.
        """
        code = self.code
        with self._blamed():
            function = code.recipe.source.resolve(code.method) if ":" in code.method else None
            bound = BoundModel(
                Model(module, self.signature, function), self.graph, self.golden_graph, self.answers
            )
            match_precision(module, self.weights)
            if any(map(is_lazy, module.parameters())):
                # Build the lazy layers first: building one resets whatever was loaded into it.
                with torch.random.fork_rng(devices=[]):
                    self._deviation(bound.model)
            load_weights(module, self.weights)
            if (error := self._deviation(bound.model)) > TOLERANCE:
                raise ModelError(
                    f"the rebuilt model's answers differ from the trained model's by {error:.2g}."
                    " Either build and args make another model, or it has state outside its"
                    " state_dict"
                )
            transforms = {name: each.resolve() for name, each in code.transforms.items()}
        return Servable(
            bound,
            decided(self.labellings, bound),
            self.model_version,
            transforms,
            self.reverses,
            lambda: code,
            self.path,
        )

    def _deviation(self, model: Model) -> float:
        error = worst_deviation(model.run_on(self.golden_graph), self.answers)
        return max(error, worst_deviation(sample_scores(model, self.answers), self.scores))

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Whatever fails in the block is the fault of the model, or of its bundle."""
        try:
            yield
        except Exception as error:
            ours = isinstance(error, GnnServeError)
            cause = str(error) if ours else f"the rebuilt model fails: {summary(error)}"
            if not self.path:
                raise ModelError(cause) from error
            then, now = (
                ", ".join(f"{name} {version}" for name, version in versions.items())
                for versions in (self.made_with, _versions())
            )
            changed = f". It was packed with {then}, and this is {now}" if then != now else ""
            raise BundleError(f"cannot load {self.path}: {cause}{changed}") from error
