"""The working directory, and the paths of the notebooks and the profiles."""

from pathlib import Path


def _is_project_directory(directory: Path) -> bool:
    has_notebooks = (directory / "notebooks/01_train_cnn.ipynb").is_file()
    return has_notebooks and (directory / "params").is_dir()


def get_working_directory() -> Path:
    """Return the base of relative paths: the current directory, or the parent of `notebooks/`.

    JupyterLab starts a kernel in `notebooks/`, where a path must mean what it does in a command.
    """
    directory = Path.cwd()
    is_notebook_directory = directory.name == "notebooks" and _is_project_directory(
        directory.parent
    )
    return directory.parent if is_notebook_directory else directory


def _find_project_directory(preferred: Path, default: Path) -> Path:
    return preferred if _is_project_directory(preferred) else default


_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# A wheel has the notebooks and profiles inside the package; a checkout has them beside it.
SHIPPED_DIRECTORY = _find_project_directory(_PACKAGE_DIRECTORY, _PACKAGE_DIRECTORY.parent)
# Copies from `nbsupport init` take precedence.
PROJECT_DIRECTORY = _find_project_directory(get_working_directory(), SHIPPED_DIRECTORY)
NOTEBOOK_PATHS = {
    path.name[:2]: path for path in sorted(PROJECT_DIRECTORY.glob("notebooks/[0-9][0-9]_*.ipynb"))
}
PROFILE_PATHS = {path.stem: path for path in sorted(PROJECT_DIRECTORY.glob("params/*.yaml"))}
