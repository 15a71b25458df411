"""Replays recorded requests through our engine and through llama-server."""
