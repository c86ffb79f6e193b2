"""Reads and writes YAML without the implicit type conversions of YAML 1.1.

PyYAML follows YAML 1.1, where 010 is 8, 1:30 is 90 and 1e-3 is a string. It also converts a label such as
`off` or `0.90` to a boolean or float before the schema is applied.
"""

import re
from typing import Any

import yaml
from yaml.resolver import BaseResolver

from . import limits
from .field_types import normalize_key

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_PLAIN_SCALAR_PATTERNS = {
    "null": "~|null|Null|NULL|",
    "bool": "(?i:true|false|yes|no|on|off)",
    "int": f"[-+]?{_DIGITS}",
    "float": rf"[-+]?(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?\.(?i:inf|nan)",
    "merge": "<<",
}
_TEXT_KEYS = ("label", "compare_to", "k_at", "dropout_at", "free", "data_root", "folder")
_OPTION_KEYS = ("options", "model_options", "benchmark_options")  # their nested keys are user-defined
_PATH_OPTIONS = ("root", "dataset_root", "classes")


class _Resolver(BaseResolver):
    """Resolves only the patterns in `_PLAIN_SCALAR_PATTERNS`."""


for _kind, _pattern in _PLAIN_SCALAR_PATTERNS.items():
    _Resolver.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$"), None)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = _Resolver.yaml_implicit_resolvers


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _Resolver.yaml_implicit_resolvers


def _check_size(text: str | bytes) -> None:
    """Checks the depth and the value count after alias expansion. It reads parser events, and constructs nothing."""
    value_count = 0
    stack: list[tuple[str | None, int]] = []  # per open collection: its anchor, and the count before it
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, value_count))
            sizes[event.anchor] = limits.MAX_YAML_VALUES  # a recursive alias expands infinitely
            value_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = stack.pop()
            sizes[anchor] = value_count - start_count
        elif isinstance(event, yaml.AliasEvent):
            value_count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100  # a long string counts as several values
            value_count += sizes[event.anchor]
        if len(stack) > limits.MAX_YAML_DEPTH:
            raise ValueError(f"Lists and mappings can be nested {limits.MAX_YAML_DEPTH} deep. Flatten them.")
        if value_count > limits.MAX_YAML_VALUES:
            raise ValueError(f"After alias expansion, the YAML has more than {limits.MAX_YAML_VALUES:,} values.")


def _construct_value(loader: _Loader, node: yaml.Node, key: str, in_options: bool) -> Any:
    """Constructs the Python value of `node`, whose parent key is `key`."""
    if isinstance(node, yaml.SequenceNode):
        return [_construct_value(loader, item, key, in_options) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _construct_mapping(loader, node, in_options or key in _OPTION_KEYS)
    if key in (_PATH_OPTIONS if in_options else _TEXT_KEYS) and node.tag != _TAG + "null":
        if in_options and key == "classes" and node.tag == _TAG + "int":  # a count, for a user-defined factory
            return int(node.value)
        return node.value
    return int(node.value) if node.tag == _TAG + "int" else loader.construct_object(node)


def _construct_mapping(loader: _Loader, node: yaml.MappingNode, in_options: bool) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    entries: dict[Any, Any] = {}
    for key_node, value_node in node.value:
        line = key_node.start_mark.line + 1
        if not isinstance(key_node, yaml.ScalarNode):
            raise ValueError(f"Line {line}: a key must be a plain name.")
        if key_node.tag == _TAG + "merge":
            for source in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                if not isinstance(source, yaml.MappingNode):
                    raise ValueError(f"Line {line}: << takes a mapping or a list of mappings.")
                merged = _construct_mapping(loader, source, in_options) | merged
            continue
        key = int(key_node.value) if key_node.tag == _TAG + "int" else key_node.value
        if key in entries:  # PyYAML would silently keep the last value
            raise ValueError(f"Line {line}: the key '{key}' is given twice.")
        entries[key] = _construct_value(loader, value_node, normalize_key(key), in_options)
    return merged | entries


def read_yaml(text: str | bytes, key: str = "") -> Any:
    """Parses a whole document, or the value of `key` if that is given."""
    if len(text) > limits.MAX_FILE_BYTES:
        raise ValueError(f"A study can be {limits.MAX_FILE_BYTES:,} bytes long. Is this the right file?")
    try:
        _check_size(text)
        loader = _Loader(text)
        node = loader.get_single_node()
        return None if node is None else _construct_value(loader, node, normalize_key(key), in_options=False)
    except yaml.YAMLError as error:
        hint = "\nThat line has a non-breaking space. Replace it with a regular space." if "\xa0" in str(error) else ""
        raise ValueError(f"Not valid YAML: {error}{hint}") from None


def dump_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True)
