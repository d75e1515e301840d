"""Experts in host memory give the results of experts on the device."""
