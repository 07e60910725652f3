"""Takes the definitions that a model needs out of the user's code, without running that code."""

from gnnserve.model.lifting.lifter import Lifter

__all__ = ["Lifter"]
