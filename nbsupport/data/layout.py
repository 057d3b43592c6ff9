"""Recognition of the classes, the training set and the test set in a directory tree."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nbsupport.data.classes import check_class_count, format_names, match_names
from nbsupport.data.directory_tree import IMAGE_DIRECTORY_NAMES, DirectoryTree
from nbsupport.data.subset_names import has_subset_pair, parse_subset_name
from nbsupport.errors import require


@dataclass(frozen=True)
class Subset:
    """The training set or the test set."""

    origin: str  # its path, for messages
    class_directories: dict[str, Path]  # by class name; one directory under "" if unlabelled


def _get_role(directory: Path) -> str | None:
    return parse_subset_name(directory.name).role


def _select_directory(directories: Sequence[Path], *roles: str) -> Path | None:
    """Select the directory for the first of `roles` that has one: `train` before `train_extra`."""
    for role in roles:
        candidates = [directory for directory in directories if _get_role(directory) == role]
        unqualified = [path for path in candidates if not parse_subset_name(path.name).qualifiers]
        if candidates := unqualified or candidates:
            require(
                len(candidates) == 1,
                f"In {candidates[0].parent}, each of "
                f"{format_names(path.name for path in candidates)} could be the {role} set. Make a "
                "directory with links named train and test to the ones to use, and set data to it.",
            )
            return candidates[0]
    return None


@dataclass
class LayoutParser:
    """Finds the subsets of a data set. `classes`, if given, resolves what is ambiguous."""

    classes: Sequence[str] = ()
    tree: DirectoryTree = field(default_factory=DirectoryTree)

    def find_subsets(self, directory: Path) -> list[Subset]:
        """Find the training set and, if there is one, the test set of labelled data."""
        root = self._skip_wrappers(directory, self.classes)
        children = self.tree.list_children(root)
        check_class_count(len(children), root)
        grandchildren = list(map(self.tree.list_children, children))
        nested_names = [[path.name for path in paths] for paths in grandchildren]
        all_have_training = all("training" in map(_get_role, paths) for paths in grandchildren)
        if all_have_training and any(map(has_subset_pair, nested_names)):
            return self._parse_subsets_within_classes(root)
        if not self._are_classes(children, self.classes):
            named = [child for child in children if _get_role(child)]
            nested = [child for child in named if self._has_classes(child, self.classes)]
            has_two_roles = len(set(map(_get_role, named))) > 1
            has_pair = has_subset_pair(child.name for child in children)
            if has_pair or (nested and (has_two_roles or named == children)):
                return self._parse_classes_within_subsets(named)
            self._check_unambiguous(root, nested)
        return [self._parse_subset(root, self.classes)]

    def find_unlabelled_subsets(self, directory: Path) -> list[Subset]:
        """Find the subsets of data that needs no class directories."""
        root = self._skip_wrappers(directory, ())
        children = self.tree.list_children(root)
        has_pair = has_subset_pair(child.name for child in children)
        training = _select_directory(children, "training") if has_pair else None
        test = training and _select_directory(children, "test", "validation")
        paths = [training, test] if training and test else [directory]
        return [Subset(str(path), {"": path}) for path in paths]

    @staticmethod
    def _are_classes(directories: Sequence[Path], classes: Sequence[str]) -> bool:
        return len(match_names({path.name for path in directories}, classes)) == len(directories)

    def _skip_wrappers(self, directory: Path, classes: Sequence[str]) -> Path:
        """Descend through directories that only hold one more, as unpacked archives do."""
        children = self.tree.list_children(directory)
        grandchildren = self.tree.list_children(children[0]) if len(children) == 1 else []
        is_class = self._are_classes(children, classes)
        if grandchildren and (not is_class or self._are_classes(grandchildren, classes)):
            return self._skip_wrappers(children[0], classes)
        return directory

    def _list_nested_names(self, child: Path, siblings: set[Path]) -> set[str]:
        """List the directory names inside `child`, except links to the resolved `siblings`."""
        paths = self.tree.list_children(self._skip_wrappers(child, ()))
        return {path.name.casefold() for path in paths if path.resolve() not in siblings}

    def _has_classes(self, directory: Path, classes: Sequence[str]) -> bool:
        children = self.tree.list_children(self._skip_wrappers(directory, classes))
        return len(children) > 1 or (len(children) == 1 and self._are_classes(children, classes))

    def _parse_subset(self, directory: Path, classes: Sequence[str]) -> Subset:
        root = self._skip_wrappers(directory, classes)
        children = self.tree.list_children(root)
        check_class_count(len(children), root)
        require(
            self._has_classes(root, classes),
            f"{root} needs at least 2 class directories with images, but has "
            f"{format_names(child.name for child in children)}. Labels are not read from file "
            "names or tables. Put the images of each class in a directory, or set data to a "
            "directory that is laid out so.",
        )
        loose_images = self.tree.list_images(root)
        require(
            not loose_images,
            f"{root} has images that are in no class directory: "
            f"{format_names(path.name for path in loose_images)}. Move them into one, or away.",
        )
        names = {child.name.casefold() for child in children}
        resolved_children = {child.resolve() for child in children}
        for child in [] if self.classes else children:
            require(
                len(self._list_nested_names(child, resolved_children) & names) < 2,
                f"{child} looks like a data set, since it repeats the classes beside it. Move it "
                "away, or list it in model.classes if it is a class.",
            )
        return Subset(str(root), {child.name: child for child in children})

    def _parse_classes_within_subsets(self, directories: Sequence[Path]) -> list[Subset]:
        """Parse the layout train/cat, test/cat."""
        first = _select_directory(directories, "training", "test", "validation")
        assert first is not None
        training = self._parse_subset(first, self.classes)
        classes = self.classes or list(training.class_directories)
        labelled = []
        for directory in directories:
            if not self._has_classes(directory, classes):
                self.tree.exclusion_reasons[directory] = "no class directories, so no labels"
            elif _get_role(first) == "training":
                labelled.append(directory)
        test = _select_directory(labelled, "test", "validation")
        return [training, self._parse_subset(test, classes)] if test else [training]

    def _parse_subsets_within_classes(self, root: Path) -> list[Subset]:
        """Parse the layout cat/train, cat/test."""
        subsets = []
        for roles in (["training"], ["test", "validation"]):
            directories = {}
            for child in self.tree.list_children(root):
                selected = _select_directory(self.tree.list_children(child), *roles)
                if selected is None:
                    continue
                require(
                    not self._has_classes(selected, ()),
                    f"{root} seems to hold several data sets, not classes. Set data to one of "
                    f"them, such as {child}.",
                )
                directories[child.name] = selected
            origin = os.path.join(root, "*", next(iter(directories.values())).name)
            subsets.append(Subset(origin, directories))
        return subsets

    def _check_unambiguous(self, root: Path, nested_subsets: Sequence[Path]) -> None:
        """Raise `InputError` if a child of `root` could be a subset or a copy of the data."""
        children = self.tree.list_children(root)
        resolved_children = {child.resolve() for child in children}
        seen_names = set[str]()
        for child in children:
            names = self._list_nested_names(child, resolved_children)
            is_container = len(children) > 1 and child.name.lower() in IMAGE_DIRECTORY_NAMES
            repeats_classes = len(names & seen_names) > 1
            has_subsets = child in nested_subsets or has_subset_pair(names)
            require(
                not (is_container or repeats_classes or has_subsets),
                f"In {root}, {format_names(path.name for path in children)} could be classes, but "
                f"{child.name!r} looks like a data set or a part of one. If they are classes, list "
                "them in model.classes. Otherwise name the sets train and test, or set data to "
                "the one directory to use.",
            )
            seen_names |= names
