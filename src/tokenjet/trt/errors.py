"""The errors that the compiler and its programs raise."""


class TensorRTError(RuntimeError):
    """A model cannot be compiled, or a program cannot be stored, loaded or run here."""


class InputError(TensorRTError, ValueError):
    """A program's arguments are not ones that it was compiled for."""
