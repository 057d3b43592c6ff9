"""The field types of the settings: how each is parsed from text, and its limits."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from nbsupport.study.config.yaml_text import NullText

MAX_NUMBER = 10**12
MAX_ITEMS = 100
MAX_TEXT_LENGTH = 4096
MAX_PCA_COMPONENTS = 4096


def parse_number(value: Any) -> float:
    """Convert a number, or decimal text such as `010`, `1e-3` or `8/255`, to a float."""
    with suppress(ValueError, ZeroDivisionError):
        # str() rejects booleans and None. float() overflows to inf, at no cost in time.
        numerator, slash, denominator = str(value).partition("/")
        number = float(numerator) / (float(denominator) if slash else 1)
        if abs(number) <= MAX_NUMBER:
            return number
    raise ValueError(f"should be a number within ±{MAX_NUMBER:.0e}, such as 0.05, 1e-3 or 8/255")


def infer_type(value: Any) -> Any:
    """Convert the text in a free-form value to None, bool, int or float, where it spells one.

    Infinity becomes the text "inf", since JSON has no such number.
    """
    if isinstance(value, Mapping):
        return {key: infer_type(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [infer_type(item) for item in value]
    if value is None or isinstance(value, NullText):
        return None
    text = str(value).lower()
    if text in ("true", "false"):
        return text == "true"
    if text in ("inf", ".inf", "+.inf", "infinity"):
        return "inf"
    if isinstance(value, str) and not re.fullmatch(r"[-+]?\.?\d[-+\d_.e/ ]*|\.?nan", text):
        return value
    number = parse_number(value)
    return int(number) if re.fullmatch(r"[-+]?[\d_]+", text) else number


def _check_plugin_value(value: Any) -> Any:
    """Reject text that could be a command, since a run.json may name any installed function."""
    if isinstance(value, Mapping | list):
        for item in [*value, *(value.values() if isinstance(value, Mapping) else ())]:
            _check_plugin_value(item)
    elif isinstance(value, str) and not re.fullmatch(r"[\w./:,+-]*", value):
        raise ValueError("should have only letters, digits and _ . / : , + - in its text")
    return value


def restore_infinity(value: Any) -> Any:
    """Convert each "inf" that `infer_type` left in `value` to a float."""
    if isinstance(value, Mapping):
        return {key: restore_infinity(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(restore_infinity, value))
    return math.inf if value == "inf" else value


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _check_unique(values: list[Any]) -> list[Any]:
    if len(set(map(repr, values))) < len(values):
        raise ValueError("should not have duplicate items")
    return values


def _parse_import_path(value: str) -> str:
    """Normalise `nets/mine.py:build` to `nets.mine:build`."""
    module, _, name = value.removeprefix("./").partition(":")
    path = f"{module.removesuffix('.py').replace('/', '.')}:{name}"
    if not all(map(str.isidentifier, re.split("[.:]", path))):
        raise ValueError("should be an import path, such as my_module:my_function")
    return path


def _check_path(value: Any) -> Any:
    if isinstance(value, str) and (len(value) > MAX_TEXT_LENGTH or "\0" in value):
        raise ValueError(f"should be a path of at most {MAX_TEXT_LENGTH} characters, without NUL")
    return value


def _parse_attack_source(value: str) -> str:
    return value if value.endswith(".npz") else _parse_import_path(value)


def _check_feature_space(name: str) -> str:
    match = re.fullmatch("raw|hog|pca([1-9][0-9]{0,8})", name)
    if not match or int(match[1] or 1) > MAX_PCA_COMPONENTS:
        raise ValueError(f"should be raw, hog, or from pca1 to pca{MAX_PCA_COMPONENTS}")
    return name


def _parse_class_names(value: Any) -> Any:
    """Accept the integers 0 to n − 1 as names. PyYAML may have made others of `01` or `1_0`."""
    names = _wrap_in_list(value)
    is_index_list = all(type(name) is int for name in names)
    if is_index_list and sorted(names) == list(range(len(names))):
        return [str(name) for name in names]
    return names


def _parse_name_or_index(value: Any) -> Any:
    """Accept an integer as a name, for a class index or a module of an `nn.Sequential`."""
    return str(value) if type(value) is int else value


_NUMBER = BeforeValidator(parse_number)
AS_LIST = BeforeValidator(_wrap_in_list)  # a single value stands for a list of one
UNIQUE = AfterValidator(_check_unique)
BOUNDED = Field(max_length=MAX_ITEMS)
NOT_EMPTY = Field(min_length=1)
UNIQUE_LIST = (BOUNDED, AS_LIST, UNIQUE)

Number = Annotated[float, _NUMBER]
PositiveNumber = Annotated[float, Field(gt=0), _NUMBER]
Rate = Annotated[float, Field(ge=1e-7, lt=1), _NUMBER]
Eps = Annotated[float, Field(ge=1 / 255, le=1), _NUMBER]
Integer = Annotated[int, _NUMBER]
Count = Annotated[int, Field(ge=0, le=10_000_000), _NUMBER]
PositiveCount = Annotated[int, Field(ge=1, le=10_000_000), _NUMBER]
Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
FilePath = Annotated[Path, BeforeValidator(_check_path)]
Name = Annotated[str, Field(max_length=100, pattern=r"^[A-Za-z][\w.-]*$")]
ImportPath = Annotated[Text, AfterValidator(_parse_import_path)]
AttackSource = Annotated[Text, AfterValidator(_parse_attack_source)]
PluginValue = Annotated[Any, BeforeValidator(infer_type), AfterValidator(_check_plugin_value)]
FeatureSpace = Annotated[str, AfterValidator(_check_feature_space)]
NameOrIndex = Annotated[Text, BeforeValidator(_parse_name_or_index)]
ClassNames = Annotated[
    list[Text], Field(max_length=1000), BeforeValidator(_parse_class_names), UNIQUE
]


class Section(BaseModel):
    """An immutable group of settings that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    @field_validator("*", mode="before")
    @classmethod
    def _parse_null(cls, value: Any, info: ValidationInfo) -> Any:
        is_optional = cls.model_fields[str(info.field_name)].default is None
        return None if is_optional and isinstance(value, NullText) else value
