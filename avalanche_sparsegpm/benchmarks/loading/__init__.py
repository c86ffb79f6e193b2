"""Shared benchmark infrastructure: data discovery, decoding and batched loading."""
