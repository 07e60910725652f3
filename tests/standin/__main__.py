"""`python -m tests.standin MODULE ARGUMENT...` runs a module with the stand-in installed."""

import runpy
import sys

from tests import standin

standin.install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
