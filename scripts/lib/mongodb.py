"""MongoDB: a standalone server, and a replica set of one member that requires TLS."""

import secrets
from urllib.parse import urlencode

from . import install, network, tls
from .process import wait_until
from .server import PASSWORD, START_TIMEOUT_SECONDS, Server
from .system import PROGRAMS_DIRECTORY, ServersError, run_command


class MongoDb(Server):
    name = "mongodb"
    default_port = 17017

    def launch(self, *, is_first_start: bool) -> None:
        self.spawn_mongod()
        if is_first_start:
            self.run_admin_command("create-root", PASSWORD)

    def spawn_mongod(self, *options: str) -> None:
        self.data_directory.mkdir(exist_ok=True)
        mongod = install.install_conda("mongodb", "mongodb=8.0") / "bin/mongod"
        common_options = [
            f"--dbpath={self.data_directory}",
            f"--bind_ip={network.HOST}",
            f"--port={self.port}",
            "--nounixsocket",
            "--auth",
            "--wiredTigerCacheSizeGB=1",
        ]
        self.spawn(
            "mongod",
            [mongod, *common_options, *options],
            port=self.port,
            readiness_probe=lambda: self.has_logged("mongod", "Waiting for connections"),
        )

    def build_url(self) -> str:
        return f"mongodb://{network.HOST}:{self.port}/"

    def run_admin_command(self, *command: str) -> str:
        python = install.install_pypi("pymongo", "pymongo==4.20.3") / "bin/python"
        return run_command(
            python, PROGRAMS_DIRECTORY / "mongodb_admin.py", self.build_url(), *command
        ).strip()


class MongoDbReplica(MongoDb):
    name = "mongodb-replica"
    default_port = 17018

    def launch(self, *, is_first_start: bool) -> None:
        key_file = self.home / "members.key"
        if is_first_start:
            key_file.touch(mode=0o600)
            key_file.write_text(secrets.token_hex())
        self.spawn_mongod(
            "--replSet=rs0",
            f"--keyFile={key_file}",
            "--tlsMode=requireTLS",
            f"--tlsCertificateKeyFile={tls.KEY_AND_CERTIFICATE}",
            f"--tlsCAFile={tls.CA}",
            "--tlsAllowConnectionsWithoutCertificates",
            "--setParameter=shutdownTimeoutMillisForSignaledShutdown=0",
        )
        if is_first_start:
            self.run_admin_command("initiate")
        if not wait_until(
            lambda: self.run_admin_command("is-primary") == "True", START_TIMEOUT_SECONDS
        ):
            raise ServersError(f"the replica set has no primary; see {self.get_log_file('mongod')}")
        if is_first_start:
            self.run_admin_command("create-root", PASSWORD)

    def build_url(self) -> str:
        return f"{super().build_url()}?{urlencode({'tls': 'true', 'tlsCAFile': tls.CA})}"
