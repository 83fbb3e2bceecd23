"""Installs software on first use, from PyPI and conda-forge."""

import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .system import PROGRAMS_DIRECTORY, ROOT, Environment, lock_directory, run_command

SOFTWARE_DIRECTORY = ROOT / "software"
CACHE_DIRECTORY = ROOT / "cache"


def build_once(directory: Path, recipe: Sequence[str], build: Callable[[], object]) -> Path:
    """Call `build` to populate `directory`, unless it was already built from the same `recipe`."""
    marker_file = directory / ".recipe"
    expected_recipe = " ".join(recipe)
    with lock_directory(directory):
        if not marker_file.exists() or marker_file.read_text() != expected_recipe:
            print(f"Setting up {directory.name}: {expected_recipe}", file=sys.stderr)
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            build()
            marker_file.write_text(expected_recipe)
    return directory


def install_pypi(name: str, *requirements: str, env: Environment | None = None) -> Path:
    """Install `requirements` in the virtual environment `name`, and return its directory."""
    directory = SOFTWARE_DIRECTORY / name

    def build() -> None:
        run_command(sys.executable, "-m", "venv", directory)
        run_command(
            directory / "bin/pip",
            "install",
            "--cache-dir",
            CACHE_DIRECTORY / "pip",
            *requirements,
            env=env,
        )

    return build_once(directory, requirements, build)


def install_conda(name: str, *specs: str) -> Path:
    """Install `specs` in the conda-forge environment `name`, and return its prefix."""
    directory = SOFTWARE_DIRECTORY / name

    def build() -> None:
        python = install_pypi("rattler", "py-rattler==0.30.0") / "bin/python"
        with lock_directory(CACHE_DIRECTORY / "conda"):
            run_command(
                python,
                PROGRAMS_DIRECTORY / "conda_install.py",
                directory,
                CACHE_DIRECTORY / "conda",
                *specs,
            )

    return build_once(directory, specs, build)
