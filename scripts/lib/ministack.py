"""MiniStack, an AWS emulator that enforces IAM policies and runs functions as host processes."""

from . import aws, install, network
from .network import HOST
from .process import STOP_TIMEOUT_SECONDS, Process, wait_until
from .server import Server
from .system import ServersError


class MiniStack(Server):
    name = "ministack"
    default_port = 14566

    def launch(self, *, is_first_start: bool) -> None:
        venv = install.install_pypi("ministack", "ministack==1.5.33", "aws-sam-translator==1.115.0")
        temp_directory = self.home / "tmp"
        temp_directory.mkdir(exist_ok=True)
        settings = {
            "AUTH": "true",
            "BIND_HOST": HOST,
            "GATEWAY_PORT": str(self.port),
            "IOT_MTLS_ENABLED": "0",
            "SFTP_ENABLED": "0",
            "PERSIST_STATE": "1",
            "STATE_DIR": str(self.data_directory / "state"),
            "S3_PERSIST": "1",
            "S3_DATA_DIR": str(self.data_directory / "s3"),
            "TMPDIR": str(temp_directory),
        }
        self.spawn(
            "ministack",
            [venv / "bin/ministack"],
            port=self.port,
            readiness_probe=lambda: network.send_request(
                f"http://{HOST}:{self.port}/_ministack/health"
            ),
            env=aws.build_environment(self.port) | settings,
        )

    def kill_functions(self) -> None:
        """Wait for running functions and kill them. The next invocation restarts them."""
        process = Process.load(self._get_pid_file("ministack"))
        if not wait_until(lambda: process.kill_children() > 0, STOP_TIMEOUT_SECONDS):
            raise ServersError(f"{self.home.name} has no running function")
