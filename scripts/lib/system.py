"""The root directory, file locks and short-lived commands."""

import fcntl
import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(os.environ.get("SERVERS_DIR") or f"/var/tmp/albireo-servers-{os.getuid()}").resolve()
PROGRAMS_DIRECTORY = Path(__file__).parent / "programs"

Argument = str | int | Path
Environment = Mapping[str, str]


class ServersError(Exception):
    """An error that is reported as a message, without a traceback."""


def create_root() -> None:
    """Create `ROOT`. Programs are executed from it, so the current user must own it."""
    ROOT.mkdir(parents=True, exist_ok=True)
    if ROOT.stat().st_uid != os.getuid():
        raise ServersError(
            f"{ROOT} belongs to another user; set SERVERS_DIR to a directory you own"
        )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive inter-process lock for `directory`, which need not exist."""
    lock_root = ROOT / "locks"
    lock_root.mkdir(exist_ok=True)
    with (lock_root / "-".join(directory.relative_to(ROOT).parts)).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run_command(*command: Argument, env: Environment | None = None, stdin: str = "") -> str:
    """Run `command` to completion and return its standard output."""
    arguments = [str(argument) for argument in command]
    result = subprocess.run(
        arguments, cwd=ROOT, env=env, input=stdin, capture_output=True, text=True
    )
    if result.returncode != 0:
        output = get_last_lines(result.stdout + result.stderr)
        raise ServersError(f"{shlex.join(arguments)} failed with {result.returncode}:\n{output}")
    return result.stdout


def get_last_lines(text: str) -> str:
    return "\n".join(text.splitlines()[-30:])


def write_properties(path: Path, properties: Mapping[str, Argument]) -> None:
    path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
