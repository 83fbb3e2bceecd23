"""The lifecycle that all servers share."""

import shutil
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import ClassVar, Self

from . import network, tls
from .process import Process, wait_until
from .system import ROOT, Argument, Environment, ServersError, get_last_lines

PASSWORD = "secret"
START_TIMEOUT_SECONDS = 180


class Server(ABC):
    """One instance of a server. Its data, settings, logs and PID files are in `home`."""

    name: ClassVar[str]
    default_port: ClassVar[int]
    stop_signal: ClassVar[signal.Signals] = signal.SIGTERM

    def __init__(self, port: int, home: Path | None = None) -> None:
        self.port = port
        self.home = home or ROOT / (
            self.name if port == self.default_port else f"{self.name}-{port}"
        )
        self.data_directory = self.home / "data"

    @classmethod
    def list_dedicated_instances(cls) -> list[Self]:
        homes = ROOT.glob(f"{cls.name}-[0-9]*")
        return [cls(int(home.name.rpartition("-")[2])) for home in homes]

    @abstractmethod
    def launch(self, *, is_first_start: bool) -> None:
        """Start the processes with `spawn`. If `is_first_start`, create the data and accounts."""

    def start(self) -> None:
        tls.ensure_certificates()
        marker_file = self.home / "initialised"
        is_first_start = not marker_file.exists()
        if is_first_start:
            self.wipe()  # An interrupted first start leaves partial data.
            self.home.mkdir()
        self.launch(is_first_start=is_first_start)
        marker_file.touch()

    def stop(self) -> None:
        self.terminate(self.stop_signal)

    def kill(self) -> None:
        self.terminate(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    def wipe(self) -> None:
        self.kill()
        if self.home.exists():
            shutil.rmtree(self.home)

    def terminate(self, signal_number: signal.Signals) -> None:
        """Terminate the server's processes in reverse start order."""
        pid_files = self.home.glob(self._get_pid_file("*").name)
        for pid_file in sorted(pid_files, key=lambda path: path.stat().st_mtime_ns, reverse=True):
            Process.load(pid_file).terminate(signal_number)
            pid_file.unlink()

    def spawn(
        self,
        name: str,
        command: Sequence[Argument],
        *,
        port: int,
        readiness_probe: Callable[[], object],
        env: Environment | None = None,
    ) -> None:
        """Start the process `name` if needed, and wait until `readiness_probe` is truthy."""
        pid_file = self._get_pid_file(name)
        log_file = self.get_log_file(name)
        if not self.is_running(name):
            if not network.is_free(port):
                raise ServersError(f"cannot start {name}: port {port} is in use")
            Process.spawn(command, log_file, env).save(pid_file)
        process = Process.load(pid_file)

        def build_error(reason: str) -> ServersError:
            return ServersError(
                f"{name} {reason}; {log_file} ends:\n{get_last_lines(log_file.read_text('latin1'))}"
            )

        def is_ready() -> bool:
            if not process.is_running():
                raise build_error("exited")
            try:
                return bool(readiness_probe())
            except (OSError, HTTPException, ServersError):
                return False

        if not wait_until(is_ready, START_TIMEOUT_SECONDS):
            raise build_error(f"is not ready after {START_TIMEOUT_SECONDS} s")

    def is_running(self, name: str) -> bool:
        pid_file = self._get_pid_file(name)
        return pid_file.exists() and Process.load(pid_file).is_running()

    def get_log_file(self, name: str) -> Path:
        return self.home / f"{name}.log"

    def has_logged(self, name: str, text: str) -> bool:
        """Return whether the process `name` has logged `text` since it started."""
        with self.get_log_file(name).open(errors="replace") as log_file:
            return any(text in line for line in log_file)

    def _get_pid_file(self, name: str) -> Path:
        return self.home / f"{name}.process"
