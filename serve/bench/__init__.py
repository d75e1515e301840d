"""`callwright bench`: the same requests, timed, against any OpenAI-compatible server."""
