"""Runs `callwright.sampling` on the device, for the requests of a step."""
