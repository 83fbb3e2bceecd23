"""TCP and HTTP probes for loopback ports."""

import socket
import urllib.request

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 5


def connect(port: int) -> socket.socket:
    return socket.create_connection((HOST, port), TIMEOUT_SECONDS)


def is_listening(port: int) -> bool:
    try:
        connect(port).close()
    except OSError:
        return False
    return True


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def send_request(url: str, method: str = "GET") -> bytes:
    """Return the body of a successful response. Proxy settings are ignored."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(
        urllib.request.Request(url, method=method), timeout=TIMEOUT_SECONDS
    ) as response:
        body: bytes = response.read()
    return body
