"""The engine, prompts, the HTTP protocols and the command line."""
