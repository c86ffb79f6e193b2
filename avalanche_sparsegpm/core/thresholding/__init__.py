"""Iterative hard thresholding: keeping the largest weights, rows or columns within a budget."""

from ...formats.aliases import create_alias_resolver

__getattr__ = create_alias_resolver(__name__)
