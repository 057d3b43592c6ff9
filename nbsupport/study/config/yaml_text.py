"""A YAML parser that keeps scalars as typed, so that only a setting's type converts its value.

YAML's own rules would turn `2024_05` into 202405, `01` into 1 and `1.10` into 1.1.
"""

import reprlib
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, YAMLError

from nbsupport.errors import InputError

MAX_SIZE = 256_000  # bytes of source, and characters after the expansion of aliases
MAX_DEPTH = 20
_TAG_PREFIX = "tag:yaml.org,2002:"
_DATA_TYPES = ("str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map")


class NullText(str):
    """An unquoted `null` or `~`: None where a setting accepts None, and text elsewhere."""


class _NodeConverter:
    """Converts nodes to dicts, lists and text. It counts the output, which aliases multiply."""

    def __init__(self) -> None:
        self.size = 0

    def convert_node(self, node: Node, depth: int = 0) -> Any:
        self.size += 1 + (len(node.value) if isinstance(node, ScalarNode) else 0)
        if self.size > MAX_SIZE:
            raise ValueError(f"its aliases expand to more than {MAX_SIZE:,} characters")
        if depth > MAX_DEPTH:
            raise RecursionError
        data_type = str(node.tag).removeprefix(_TAG_PREFIX)
        if data_type not in _DATA_TYPES:
            raise ValueError(f"line {node.start_mark.line + 1} has the unsupported tag {node.tag}")
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, depth + 1)
        if not isinstance(node, ScalarNode):
            return [self.convert_node(item, depth + 1) for item in node.value]
        if data_type == "null":
            return NullText(node.value) if node.value else None
        return str(node.value)

    def _convert_mapping(self, node: MappingNode, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, line_number = self.convert_node(key_node, depth), key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise ValueError(f"line {line_number} has a key that is not text")
            if key in mapping:
                raise ValueError(f"line {line_number} has the duplicate key {reprlib.repr(key)}")
            mapping[key] = self.convert_node(value_node, depth)
        bases = mapping.pop("<<", [])  # YAML's merge key: the first definition has priority
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise ValueError(f"the merge key << needs mappings, not {reprlib.repr(base)}")
            mapping.update({key: value for key, value in base.items() if key not in mapping})
        return mapping


def parse_yaml(source: str | bytes, description: str) -> Any:
    """Parse `source` into dicts, lists and text. An empty value is None.

    Bytes may be UTF-8 or UTF-16. `description` names the source in an `InputError`.
    """
    try:
        if len(source) > MAX_SIZE:
            raise ValueError(f"it is larger than {MAX_SIZE:,} bytes")
        root = YAML(typ="safe", pure=True).compose(source)
        return None if root is None else _NodeConverter().convert_node(root)
    except RecursionError:  # the parser's own, or MAX_DEPTH
        reason = f"it is nested more than {MAX_DEPTH} levels deep"
    # The parser raises the last three for an invalid escape or %YAML directive.
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        reason = str(error)[:600]
    raise InputError(f"{description} is not valid YAML for a profile: {reason}")
