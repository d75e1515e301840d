"""The paged KV cache and the recurrent state."""
