"""The Flax layers that the model families are built from. They know nothing of files."""
