"""Recognition of the training, validation and test set in directory names and array keys."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SUBSET_WORD = re.compile(
    r"(?P<prefix>[xy])?"
    r"(?:(?P<training>train(?:ing|val)?)|(?P<test>test(?:ing)?|holdout)"
    r"|(?P<validation>val(?:id|idate|idation)?|eval(?:uation)?|dev))"
    r"(?P<suffix>set|data|dataset|images|imgs|labels|[xy])?"
)
ROLES = ("training", "test", "validation")


class SubsetName(NamedTuple):
    role: str | None  # one of ROLES
    qualifiers: list[str]  # the other words, in lower case


def parse_subset_name(name: str) -> SubsetName:
    """Parse a name such as `seg_train`, `TestSet`, `val2017` or `Xtrain`."""
    roles, qualifiers = list[str](), list[str]()
    for word in map(str.lower, _WORD.findall(name)):
        if match := _SUBSET_WORD.fullmatch(word):
            roles += [role for role in ROLES if match[role]]
            qualifiers += filter(None, match.group("prefix", "suffix"))
        else:
            qualifiers.append(word)
    names_both = {"training", "test"} <= set(roles)  # such as train_test_split
    return SubsetName(roles[0] if roles and not names_both else None, qualifiers)


def has_subset_pair(names: Iterable[str]) -> bool:
    """Test for names such as `train` and `test1`, unlike the classes `train` and `test_tube`."""
    parsed_names = list(map(parse_subset_name, names))
    if all(name.role for name in parsed_names):
        return len({name.role for name in parsed_names}) > 1
    roles_by_qualifier: dict[str, set[str]] = {}
    for role, qualifiers in parsed_names:
        if role:
            qualifier = " ".join(word for word in qualifiers if not word.isdecimal())
            roles_by_qualifier.setdefault(qualifier, set()).add(role)
    return any(len(roles) > 1 for roles in roles_by_qualifier.values())


def describe_origins(origins: list[str]) -> str:
    """Name the directory or the arrays of the training set, and of the test set if there is one."""
    if len(origins) == 1:
        return f"There is no separate test set: all splits are drawn from {origins[0]}."
    return f"The training set is {origins[0]}, and the test set is {origins[1]}."
