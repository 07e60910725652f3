"""This package takes the definitions that a model needs from user code, without running it."""

from gnnserve.packing.source_capture.capturer import SourceCapturer

__all__ = ["SourceCapturer"]
