"""Structured output: compiles a request's grammars, and gives the sampler its token masks."""
