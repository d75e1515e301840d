"""Speculative decoding: proposers of draft tokens, and the policy that turns them on and off."""
