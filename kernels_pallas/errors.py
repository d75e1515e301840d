"""Importable without JAX, so that the command line can catch it."""


class KernelError(RuntimeError):
    """The kernels that were asked for cannot run here."""
