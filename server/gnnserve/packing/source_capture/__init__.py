"""This package extracts a model's source from the user's files, without running those files."""

from gnnserve.packing.source_capture.capturer import GraphNames, SourceCapturer

__all__ = ["GraphNames", "SourceCapturer"]
