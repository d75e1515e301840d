"""Loads, quantizes and saves weights. It runs no forward pass."""
