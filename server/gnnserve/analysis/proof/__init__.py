"""This package proves which part of the graph a model's answers can depend on.

It never looks at an output. It records the tensor operations of one run, and reasons about them:

1. `capture.py` records a run as a `Program`, which `program.py` defines. `source_lines.py` finds
   the line of source that made each step.
2. `kinds.py` defines what a tensor can be, for example "a row for each edge". `dependence.py` says
   how far away a row's inputs can lie.
3. `rules.py` finds the rule that gives the kind of an operation's result. The rules themselves are
   in `rowwise.py`, `shaping.py`, `masking.py` and `hops.py`.
4. `interpreter.py` applies the rules to a program, from its inputs to its outputs.
5. `verdict.py` turns the outputs' kinds into a `Proof`. `python_reads.py` judges each number that
   Python took from a tensor, and `python_code.py` reads the source to see what became of it.
"""
