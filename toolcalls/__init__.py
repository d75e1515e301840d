"""Dialects of tool calls, and the parser that reads them. Pure Python: no JAX."""
