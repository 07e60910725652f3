"""This package keeps things on disk: bundles, the update log and a server's state folder."""
