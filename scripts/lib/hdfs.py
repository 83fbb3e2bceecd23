"""HDFS, one NameNode and one DataNode: WebHDFS on `port`; it also uses the next five ports."""

import json
import os
from pathlib import Path
from xml.sax.saxutils import escape

from . import java, network
from .network import HOST
from .server import Server
from .system import Argument, run_command, write_properties

ARTIFACTS = [f"org.apache.hadoop:hadoop-{part}:3.5.0" for part in ("common", "hdfs", "hdfs-client")]
SUPERUSER = "hdfs"
NAME_NODE = "org.apache.hadoop.hdfs.server.namenode.NameNode"
DATA_NODE = "org.apache.hadoop.hdfs.server.datanode.DataNode"
LOGGING = {
    "log4j.rootLogger": "INFO,console",
    "log4j.appender.console": "org.apache.log4j.ConsoleAppender",
    "log4j.appender.console.layout": "org.apache.log4j.SimpleLayout",
}


class Hdfs(Server):
    name = "hdfs"
    default_port = 19870

    def launch(self, *, is_first_start: bool) -> None:
        config_directory = self.home / "conf"
        jvm = java.build_command(config_directory, java.install_jars("hdfs", *ARTIFACTS))
        jvm.append("--add-opens=java.base/java.lang=ALL-UNNAMED")
        env = {**os.environ, "HADOOP_USER_NAME": SUPERUSER}
        if is_first_start:
            self._configure(config_directory)
            run_command(*jvm, NAME_NODE, "-format", "-nonInteractive", env=env)
        self.spawn(
            "namenode",
            [*jvm, NAME_NODE],
            port=self.port,
            readiness_probe=lambda: network.is_listening(self.port),
            env=env,
        )
        self.spawn(
            "datanode",
            [*jvm, DATA_NODE],
            port=self.port + 1,
            readiness_probe=self._accepts_writes,
            env=env,
        )

    def _configure(self, config_directory: Path) -> None:
        for application in ("hdfs", "datanode", "static"):
            (config_directory / "webapps" / application).mkdir(parents=True)
        write_properties(config_directory / "log4j.properties", LOGGING)
        _write_site_xml(
            config_directory / "core-site.xml",
            {
                "fs.defaultFS": f"hdfs://{HOST}:{self.port + 2}",
                "hadoop.tmp.dir": self.data_directory,
            },
        )
        _write_site_xml(
            config_directory / "hdfs-site.xml",
            {
                "dfs.replication": 1,
                "dfs.namenode.http-address": f"{HOST}:{self.port}",
                "dfs.namenode.safemode.extension": 0,
                "dfs.datanode.hostname": HOST,
                "dfs.datanode.http.address": f"{HOST}:{self.port + 1}",
                "dfs.datanode.http.internal-proxy.port": self.port + 3,
                "dfs.datanode.address": f"{HOST}:{self.port + 4}",
                "dfs.datanode.ipc.address": f"{HOST}:{self.port + 5}",
                # By default most small writes sleep 400 ms when the file is closed.
                "dfs.client.block.write.locateFollowingBlock.initial.delay.ms": 10,
                "dfs.client.block.write.locateFollowingBlock.retries": 10,
            },
        )

    def _accepts_writes(self) -> bool:
        """A write succeeds only once the DataNode has registered and safe mode has ended."""
        file_url = f"http://{HOST}:{self.port}/webhdfs/v1/.ready?user.name={SUPERUSER}"
        redirect = network.send_request(
            f"{file_url}&op=CREATE&overwrite=true&noredirect=true", "PUT"
        )
        network.send_request(json.loads(redirect)["Location"], "PUT")
        network.send_request(f"{file_url}&op=DELETE", "DELETE")
        return True


def _write_site_xml(path: Path, settings: dict[str, Argument]) -> None:
    properties = "".join(
        f"<property><name>{name}</name><value>{escape(str(value))}</value></property>\n"
        for name, value in settings.items()
    )
    path.write_text(f"<configuration>\n{properties}</configuration>\n")
