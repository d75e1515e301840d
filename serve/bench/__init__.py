"""`callwright bench`: times a fixed set of requests against any OpenAI-compatible server."""
