"""A test CA, the certificate that it signs for every server, and an unrelated CA."""

from pathlib import Path

from . import install
from .system import ROOT, Argument, run_command

DIRECTORY = ROOT / "tls"
CA = DIRECTORY / "ca.pem"
OTHER_CA = DIRECTORY / "other-ca.pem"
CERTIFICATE = DIRECTORY / "server.pem"
KEY = DIRECTORY / "server.key"
KEY_AND_CERTIFICATE = DIRECTORY / "server-with-key.pem"

SUBJECT_ALT_NAMES = "DNS:localhost,IP:127.0.0.1"
CA_EXTENSIONS = ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"]
SERVER_EXTENSIONS = [
    "basicConstraints=critical,CA:FALSE",
    "extendedKeyUsage=serverAuth,clientAuth",
    f"subjectAltName={SUBJECT_ALT_NAMES}",
]


def ensure_certificates() -> None:
    install.build_once(DIRECTORY, [SUBJECT_ALT_NAMES], _create_certificates)


def _create_certificates() -> None:
    _issue_certificate(CA, "Albireo test CA", CA_EXTENSIONS)
    _issue_certificate(OTHER_CA, "Unrelated test CA", CA_EXTENSIONS)
    _issue_certificate(
        CERTIFICATE, "localhost", SERVER_EXTENSIONS, "-CA", CA, "-CAkey", CA.with_suffix(".key")
    )
    KEY_AND_CERTIFICATE.touch(mode=0o600)
    KEY_AND_CERTIFICATE.write_text(KEY.read_text() + CERTIFICATE.read_text())


def _issue_certificate(
    certificate: Path, common_name: str, extensions: list[str], *signer_options: Argument
) -> None:
    run_command(
        *("openssl", "req", "-x509", "-config", "/dev/null", "-days", 3650, *signer_options),
        *("-newkey", "rsa:2048", "-noenc", "-keyout", certificate.with_suffix(".key")),
        *("-subj", f"/CN={common_name}", "-out", certificate),
        *(argument for extension in extensions for argument in ("-addext", extension)),
    )
