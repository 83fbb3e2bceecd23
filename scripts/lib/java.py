"""Java programs, with their libraries from Maven Central."""

import os
import shutil
from pathlib import Path

from . import install
from .system import Argument, lock_directory, run_command

JVM_OPTIONS = [
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Djava.net.preferIPv4Stack=true",
]

POM_TEMPLATE = """<project><modelVersion>4.0.0</modelVersion>
<groupId>albireo.test</groupId><artifactId>server</artifactId><version>0</version>
<packaging>pom</packaging><dependencies>{}</dependencies></project>
"""
DEPENDENCY_TEMPLATE = """
<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>
"""


def build_command(*class_path: Path) -> list[Argument]:
    return [*_resolve_program("java"), *JVM_OPTIONS, "-cp", os.pathsep.join(map(str, class_path))]


def install_jars(name: str, *artifacts: str) -> Path:
    """Install `artifacts` (group:artifact:version) with dependencies; return the class path."""
    directory = install.SOFTWARE_DIRECTORY / name
    repository = install.CACHE_DIRECTORY / "maven"

    def build() -> None:
        pom = directory / "pom.xml"
        dependencies = (DEPENDENCY_TEMPLATE.format(*artifact.split(":")) for artifact in artifacts)
        pom.write_text(POM_TEMPLATE.format("".join(dependencies)))
        with lock_directory(repository):
            run_command(
                *(*_resolve_program("mvn"), "--batch-mode", "--quiet", "--file", pom),
                *("dependency:copy-dependencies", "-DincludeScope=runtime"),
                *(f"-Dmaven.repo.local={repository}", f"-DoutputDirectory={directory}"),
            )

    return install.build_once(directory, artifacts, build) / "*"


def _resolve_program(name: str) -> list[Argument]:
    """Prefer the system JDK and Maven, because they trust the system's CA certificates."""
    if shutil.which("javac") and shutil.which("mvn"):
        return [name]
    prefix = install.install_conda("java", "openjdk=17", "maven=3.9")
    return ["env", f"JAVA_HOME={prefix}/lib/jvm", prefix / "bin" / name]
