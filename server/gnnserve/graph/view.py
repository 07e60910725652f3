"""A view is the graph at one version.

A plan, which computes the model's outputs, is handed a view with each call. It never keeps the view
after the call.

There are three kinds:

- The *current* view is the graph in service. The caches describe this view, so it is the only one
  that may use and fill them without restriction.
- A *frozen* view is an older version that long reads are still using. It was the current view until
  a write went ahead without waiting for those reads. It keeps the structure that it had, and a copy
  of each feature row that later writes overwrite.
- A *what-if* is another view with a caller's change on top. The change is never stored.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from gnnserve.graph.features import Features, ShadowedFeatures
from gnnserve.graph.overlay import Edit, Overlay


class GraphView:
    """A `GraphView` joins a structure and the features that go with it.

    Attributes:
        parent: This is the view that a what-if's change is on top of. For other views it is None.
        scratch: This holds results that are valid only for this view, such as the layer outputs
            that a what-if changes. It is dropped with the view.
    """

    def __init__(self, structure: Overlay, features: Features) -> None:
        self.structure = structure
        self.is_current = True
        self.parent: GraphView | None = None
        self.scratch: dict[Hashable, Any] = {}
        self._features = features

    @property
    def version(self) -> int:
        return self.structure.version

    @property
    def features(self) -> Features:
        return self._features

    @property
    def assumed_edits(self) -> Sequence[Edit]:
        """Return the edits of a what-if's change. Any other view has none."""
        return ()

    def with_change(self, draft: Overlay) -> "GraphView":
        """Return a what-if view, which shows this view as it would be after a change.

        `draft` holds the change, and must be an overlay on this view's structure.
        """
        return _WhatIf(self, draft)

    def freeze(self) -> None:
        """Keep this view at its version, for the reads that still use it, while the graph moves on.

        From now on, `preserve` must be called before each write to the graph's features.
        """
        self._features = ShadowedFeatures(self._features)
        self.is_current = False

    def preserve(self, edits: Sequence[Edit]) -> None:
        """Copy the feature rows that `edits` are about to overwrite in the current view."""
        assert isinstance(self._features, ShadowedFeatures)
        self._features.preserve(edits, self.structure)


class _WhatIf(GraphView):
    parent: GraphView

    def __init__(self, parent: GraphView, draft: Overlay) -> None:
        super().__init__(draft, parent.features)
        self.is_current = False
        self.parent = parent
        self._built_on: Features | None = None
        self._num_edits_shown = 0

    @property
    def features(self) -> Features:
        """Return the parent's features with the assumed change on top.

        Freezing the parent gives it a new `Features` object. The result is then built again on that
        object, so that later writes to the graph do not show through. The draft may still be
        growing, because a step can read what the earlier steps have written.
        """
        if self._built_on is not self.parent.features:
            self._built_on = self.parent.features
            self._features = ShadowedFeatures(self._built_on)
            self._num_edits_shown = 0
        edits = self.assumed_edits
        if self._num_edits_shown < len(edits):
            self._features.apply(edits[self._num_edits_shown :])
            self._num_edits_shown = len(edits)
        return self._features

    @property
    def assumed_edits(self) -> Sequence[Edit]:
        return self.structure.edits
