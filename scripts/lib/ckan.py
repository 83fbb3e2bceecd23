"""CKAN with DataStore. Its PostgreSQL, Redis and Solr use the next three ports."""

import os
import shutil
import signal
from functools import cached_property
from pathlib import Path

from . import install, java, network, postgresql
from .network import HOST
from .server import PASSWORD, Server
from .system import PROGRAMS_DIRECTORY, Argument, Environment, run_command

CREATE_DATABASES_SQL = f"""
CREATE ROLE ckan LOGIN PASSWORD '{PASSWORD}';
CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}';
CREATE DATABASE ckan OWNER ckan;
CREATE DATABASE datastore OWNER ckan;
"""


class Ckan(Server):
    name = "ckan"
    default_port = 19500

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.database = postgresql.PostgreSql(port + 1, self.home / "postgresql")
        self.redis_port = port + 2
        self.solr_port = port + 3
        self.url = f"http://{HOST}:{port}"
        self.solr_url = f"http://{HOST}:{self.solr_port}/solr/ckan"
        self.config_file = self.home / "ckan.ini"

    def launch(self, *, is_first_start: bool) -> None:
        self.database.start()
        self._spawn_redis()
        self._spawn_solr(is_first_start=is_first_start)
        if is_first_start:
            self._configure()
            self._create_site()
        options: list[Argument] = ["-H", HOST, "-p", self.port, "--disable-reloader", "--threaded"]
        self.spawn(
            "ckan",
            [self._venv / "bin/ckan", "-c", self.config_file, "run", *options],
            port=self.port,
            readiness_probe=lambda: network.send_request(f"{self.url}/api/3/action/status_show"),
            env=self._env,
        )

    def terminate(self, signal_number: signal.Signals) -> None:
        super().terminate(signal_number)
        self.database.terminate(
            signal_number if signal_number == signal.SIGKILL else self.database.stop_signal
        )

    @cached_property
    def _support_prefix(self) -> Path:
        return install.install_conda("ckan-support", "redis-server=8", "libmagic")

    @cached_property
    def _env(self) -> Environment:
        """The environment in which pip compiles psycopg2 and CKAN loads libpq and libmagic."""
        client_prefix = postgresql.install_software()
        return {
            **os.environ,
            "PATH": f"{client_prefix}/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{client_prefix}/lib:{self._support_prefix}/lib",
        }

    @cached_property
    def _venv(self) -> Path:
        return install.install_pypi("ckan", "ckan[requirements]==2.12.0", env=self._env)

    def _spawn_redis(self) -> None:
        options: list[Argument] = ["--bind", HOST, "--port", self.redis_port, "--save", ""]
        self.spawn(
            "redis",
            [self._support_prefix / "bin/redis-server", *options, "--requirepass", PASSWORD],
            port=self.redis_port,
            readiness_probe=lambda: network.is_listening(self.redis_port),
        )

    def _spawn_solr(self, *, is_first_start: bool) -> None:
        home = self.home / "solr"
        if is_first_start:
            config_directory = home / "ckan/conf"
            config_directory.mkdir(parents=True)
            (home / "solr.xml").write_text("<solr/>")
            for file_name in ("core.properties", "conf/protwords.txt", "conf/synonyms.txt"):
                (home / "ckan" / file_name).touch()
            (schema,) = self._venv.glob("lib/python*/site-packages/ckan/config/solr/schema.xml")
            shutil.copy(schema, config_directory)
            shutil.copy(PROGRAMS_DIRECTORY / "solrconfig.xml", config_directory)
        jvm = java.build_command(
            java.install_jars("solr", "org.apache.solr:solr-test-framework:9.10.1")
        )
        self.spawn(
            "solr",
            [*jvm, PROGRAMS_DIRECTORY / "Solr.java", home, self.solr_port],
            port=self.solr_port,
            readiness_probe=lambda: network.send_request(f"{self.solr_url}/select?q=*:*"),
        )

    def _configure(self) -> None:
        self._run_ckan("generate", "config", self.config_file)
        self._run_ckan(
            "config-tool",
            self.config_file,
            f"ckan.site_url={self.url}",
            "ckan.plugins=datastore",
            f"ckan.storage_path={self.data_directory / 'storage'}",
            f"sqlalchemy.url={self.database.build_url('ckan', 'ckan')}",
            f"ckan.datastore.write_url={self.database.build_url('ckan', 'datastore')}",
            f"ckan.datastore.read_url={self.database.build_url('reader', 'datastore')}",
            # A search crashes when it returns its connection to a full pool.
            "ckan.datastore.sqlalchemy.pool_size=40",
            f"ckan.redis.url=redis://:{PASSWORD}@{HOST}:{self.redis_port}/0",
            f"solr_url={self.solr_url}",
        )

    def _create_site(self) -> None:
        def run_cli(command: str) -> str:
            return self._run_ckan("-c", self.config_file, *command.split())

        self.database.execute(CREATE_DATABASES_SQL)
        run_cli("db init")
        self.database.execute(run_cli("datastore set-permissions"))
        run_cli("user add admin email=admin@example.org password=test-password")
        run_cli("sysadmin add admin")
        (self.home / "token").write_text(run_cli("user token add admin tests -q").split()[-1])

    def _run_ckan(self, *arguments: Argument) -> str:
        return run_command(self._venv / "bin/ckan", *arguments, env=self._env)
