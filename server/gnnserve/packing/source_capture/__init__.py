"""Takes the definitions that a model needs out of the user's code, without running that code."""

from gnnserve.packing.source_capture.capturer import SourceCapturer

__all__ = ["SourceCapturer"]
