"""Generation from token ids, with no HTTP. Start at `engine.Engine`."""
