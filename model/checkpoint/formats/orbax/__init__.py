"""The converted checkpoints that `callwright convert` writes."""
