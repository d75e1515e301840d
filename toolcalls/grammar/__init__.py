"""Grammar text for llguidance, from dialects and schemas."""
