"""From a conversation to prompt tokens, through the checkpoint's own template."""
