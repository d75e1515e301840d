"""The streaming parser, which splits a reply into reasoning, content and tool calls."""
