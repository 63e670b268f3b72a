"""Making a private certificate authority, and certificates signed by it."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from veilmul_common.errors import InputError

_VALID_FOR = timedelta(days=825)


class Identity(NamedTuple):
    """A certificate and its private key, in PEM."""

    cert: bytes
    key: bytes


class Authority:
    """A private certificate authority.

    Its key is never written down, so nothing more can be signed once this object is gone.
    """

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name("Veilmul private authority")
        self.cert = self._sign(self._name, self._key, x509.BasicConstraints(True, path_length=0))

    def server(self, hosts: Sequence[str]) -> Identity:
        names = x509.SubjectAlternativeName([_host_name(host) for host in hosts])
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        return self._issue("Veilmul server", names, usage)

    def client(self, name: str) -> Identity:
        return self._issue(name, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))

    def _issue(self, name: str, *extensions: x509.ExtensionType) -> Identity:
        key = ec.generate_private_key(ec.SECP256R1())
        cert = self._sign(_name(name), key, x509.BasicConstraints(False, None), *extensions)
        pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        return Identity(cert, pem)

    def _sign(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            self._name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            not_valid_before=now - timedelta(hours=1),  # clocks differ
            not_valid_after=now + _VALID_FOR,
        )
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _name(common_name: str) -> x509.Name:
    if len(common_name.encode()) > 64:
        raise InputError(f"{common_name!r} is over a certificate's limit of 64 bytes")
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host or not all(c.isascii() and (c.isalnum() or c in "-.*_") for c in host):
            raise InputError(f"{host!r} is not a host name or an IP address") from None
        return x509.DNSName(host)
