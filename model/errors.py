"""Errors whose message is meant for the user, not for a traceback."""

LOADABLE = (
    "Use the unquantized checkpoint with --quantize, or one in block FP8, GGUF, NVFP4, GPTQ, "
    "AWQ or compressed-tensors"
)


class CheckpointError(ValueError):
    """The checkpoint cannot be served. The message names the file or setting at fault."""


class MeshError(ValueError):
    """The mesh that was asked for cannot run this model on these devices."""


class HubError(CheckpointError):
    """The hub did not give a file. The file may be sound, and a retry may get it."""
