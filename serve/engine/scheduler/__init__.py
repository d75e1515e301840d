"""Continuous batching, chunked prefill, prefix caching and preemption."""
