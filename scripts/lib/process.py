"""Background processes, identified by PID and start time because PIDs are reused."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .system import Argument, Environment, ServersError

STOP_TIMEOUT_SECONDS = 30

# Field indexes in /proc/PID/stat, starting after the command name.
STATE_INDEX, PARENT_PID_INDEX, THREAD_COUNT_INDEX, START_TIME_INDEX = 0, 1, 17, 19


def wait_until(condition: Callable[[], bool], timeout_seconds: float) -> bool:
    """Poll `condition`, and return whether it became true within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _read_stat(pid: int) -> list[str] | None:
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None


def _get_start_time(stat: list[str]) -> str:
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id}/{stat[START_TIME_INDEX]}"


@dataclass(frozen=True)
class Process:
    pid: int
    start_time: str

    @classmethod
    def spawn(cls, command: Sequence[Argument], log_file: Path, env: Environment | None) -> Self:
        """Start a detached process in the directory of `log_file`."""
        with log_file.open("w") as output:
            child = subprocess.Popen(
                [str(argument) for argument in command],
                cwd=log_file.parent,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        stat = _read_stat(child.pid)
        if stat is None:
            raise ServersError(f"{command[0]} is not in /proc; the test servers need Linux")
        return cls(child.pid, _get_start_time(stat))

    @classmethod
    def load(cls, pid_file: Path) -> Self:
        pid, start_time = pid_file.read_text().split()
        return cls(int(pid), start_time)

    def save(self, pid_file: Path) -> None:
        pid_file.write_text(f"{self.pid} {self.start_time}\n")

    def is_running(self) -> bool:
        stat = _read_stat(self.pid)
        if stat is None or _get_start_time(stat) != self.start_time:
            return False
        # A zombie holds its ports and files until its last thread has exited.
        return stat[STATE_INDEX] != "Z" or stat[THREAD_COUNT_INDEX] != "1"

    def terminate(self, signal_number: signal.Signals) -> None:
        """Send `signal_number`, wait for the exit, then kill the remaining process tree."""
        processes = self._list_process_tree()
        self._send_signal(signal_number)
        wait_until(lambda: not self.is_running(), STOP_TIMEOUT_SECONDS)
        self._kill_all(processes)

    def kill_children(self) -> int:
        """Kill the descendants of the process, and return their count."""
        descendants = self._list_process_tree()[1:]
        self._kill_all(descendants)
        return len(descendants)

    def _kill_all(self, processes: list["Process"]) -> None:
        for process in processes:
            process._send_signal(signal.SIGKILL)
        if not wait_until(
            lambda: not any(map(Process.is_running, processes)), STOP_TIMEOUT_SECONDS
        ):
            raise ServersError(f"process {self.pid} or a descendant survived SIGKILL")

    def _send_signal(self, signal_number: signal.Signals) -> None:
        if self.is_running():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def _list_process_tree(self) -> list["Process"]:
        if not self.is_running():
            return []
        processes: list[Process] = [self]
        for entry in Path("/proc").glob("[0-9]*"):
            pid = int(entry.name)
            if (stat := _read_stat(pid)) and int(stat[PARENT_PID_INDEX]) == self.pid:
                processes += Process(pid, _get_start_time(stat))._list_process_tree()
        return processes
