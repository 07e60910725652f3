"""This module words the error for a global that a bundle cannot hold."""

from gnnserve.errors import ModelError
from gnnserve.model.global_reads import Chain
from gnnserve.packing.source_capture import literals
from gnnserve.packing.source_capture.script import Script, Statement


class UncapturableGlobalError(Exception):
    """Some code reads a global whose value cannot be rebuilt without running the script.

    The capturer turns this into a ModelError once it knows which class or function is the reader.
    """

    def __init__(self, script: Script, chain: Chain, bindings: list[Statement]) -> None:
        message = (
            f"`{literals.chain_as_source(chain)}` is not a plain value, and only running {script}"
            f" could make `{chain[0]}`"
        )
        if bindings:
            first_line = bindings[-1].text.splitlines()[0]
            message += f" (`{first_line[:80]}`)"
        super().__init__(message)
        self._name = chain[0]

    def for_reader(self, reader: str, builder: str | None) -> ModelError:
        """Return the error for the user, with advice on how they can change their code.

        `reader` names the class or the function that reads the global. `builder` names the one that
        was given as `build`, if the code is a model's.
        """
        message = (
            f"{reader} reads a global that cannot be packed: {self}.\n"
            f"Have {reader} take what it needs from `{self._name}` as a parameter"
        )
        if builder:
            message += (
                ". A part of the graph goes to forward, by its name in data:\n\n"
                "    def forward(self, x, edge_index):  # or forward(self, data)\n\n"
                f"Anything else goes to {builder}, and to pack as JSON:\n\n"
                f"    gnnserve.pack(path, model=model, data=data, build={builder}, args={{...}})"
                "\n\nA `metadata` parameter is given the graph's node and edge types"
            )
        else:
            message += ", or from a global that holds a plain value"
        return ModelError(
            f"{message}.\nOr move {reader} to a file that is safe to run, and name that file in"
            " include=."
        )
