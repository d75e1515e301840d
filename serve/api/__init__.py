"""The HTTP API. Each protocol has a folder with request.py, reader.py and route.py."""
