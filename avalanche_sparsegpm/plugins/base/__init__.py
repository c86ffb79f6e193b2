"""Shared plugin infrastructure: hooks into a strategy's training loop, and extra passes over its data."""
