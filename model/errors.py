"""Errors whose message is meant for the user, not for a traceback."""


class CheckpointError(ValueError):
    """The checkpoint cannot be served. The message names the file or setting at fault."""


class MeshError(ValueError):
    """The mesh that was asked for cannot run this model on these devices."""
