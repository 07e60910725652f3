"""The compiler turns a model's expressions into stages, and runs a stage on any set of rows.

`analysis/lowering/` makes the expressions from a recorded run. From there:

1. `rewrites.py` fuses gathers with their reductions, and moves linear maps to their cheaper side.
2. `stages.py` cuts the expressions at each hop, and chooses the values that are worth keeping.
3. `steps.py` lays each stage out as a flat list of torch operations.
4. `evaluation.py` runs those lists on the rows that a caller needs.
"""
