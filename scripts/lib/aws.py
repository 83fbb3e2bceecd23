"""Environment variables that isolate AWS tools and SDKs from real accounts."""

import os

from .network import HOST


def list_inherited_variables() -> list[str]:
    """Return the names of the caller's AWS variables, which child processes must not inherit."""
    return [name for name in os.environ if name.startswith("AWS_")]


def build_environment(port: int) -> dict[str, str]:
    """Return the current environment with AWS variables for the emulator on `port`."""
    kept_names = os.environ.keys() - list_inherited_variables()
    return {name: os.environ[name] for name in kept_names} | build_variables(port)


def build_variables(port: int) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "SAM_CLI_TELEMETRY": "0",
    }
