"""*Lowering* turns a recorded program into the compiler's expressions.

A program works on whole tensors of one particular graph. The proof has found which of their axes
run over nodes or edges, and which tensors are indices. With that, each operation can be restated
for a single node or edge. `translation.py` goes through the program, `hops.py` handles gathers and
scatters, and `rowwise.py` handles the rest.
"""
