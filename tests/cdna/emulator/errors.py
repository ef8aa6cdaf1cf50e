class Unsupported(Exception):
    """The emulator lacks an instruction, a modifier or an operand."""


class Fault(Exception):
    """The kernel did something that would crash or corrupt memory on a GPU."""
