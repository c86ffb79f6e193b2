"""The built-in method parts. Importing a module registers the parts that it defines."""

from ...formats.aliases import create_alias_resolver
from . import baselines as baselines
from . import projection as projection
from . import retention as retention
from . import sparsity as sparsity

__getattr__ = create_alias_resolver(__name__)
