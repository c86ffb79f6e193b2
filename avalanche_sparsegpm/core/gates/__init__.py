"""k-winners and heterogeneous dropout: masks on a model's hidden activations."""

from ...formats.aliases import create_alias_resolver

__getattr__ = create_alias_resolver(__name__)
