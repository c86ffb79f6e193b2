"""Versions of the stored formats, and the migrations from older versions."""
