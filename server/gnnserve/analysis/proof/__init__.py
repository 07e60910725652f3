"""This package proves which part of the graph a model's answers can depend on.

It never looks at an output. It records the tensor operations of one run, and reasons about them:

1. `capture.py` records a run as a `Program`, which `program.py` defines.
2. `kinds.py` defines what a tensor can be, for example "a row for each edge".
3. `rules.py` holds the table that gives the kind of each operation's result.
4. `interpreter.py` applies the rules to a program, from its inputs to its outputs.
5. `verdict.py` turns the outputs' kinds into a receptive field, or a reason why there is none.
"""
