"""Avalanche plugins, which schedule calls to the core and log its metrics."""
