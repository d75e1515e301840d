"""`callwright plan`: whether a model fits a machine, with neither of them at hand."""
