"""Per-layer constraints on an optimizer step: projection, proximal step and freezing."""

from ...formats.aliases import create_alias_resolver

__getattr__ = create_alias_resolver(__name__)
