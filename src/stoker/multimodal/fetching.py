"""Downloads a URL that a stranger has named, without lending them the server's network.

A name is resolved once, its addresses are checked, and the connection goes to one of those very
addresses, so a name that answers differently the second time gains nothing. Each redirect starts
over. Proxies are not used, as they would resolve the name themselves.
"""

from __future__ import annotations

import gzip
import http.client
import socket
import ssl
import string
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from stoker.multimodal.limits import BadMedia, MediaLimits

MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}
_HEADERS = {"User-Agent": "stoker", "Accept": "image/*, video/*, */*;q=0.1"}
_CHUNK_BYTES = 1 << 16

_tls = cache(ssl.create_default_context)

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Protocol assignments, Teredo among them, some of which older Pythons take for global; and the
# address at which Azure's hosts serve their guests.
_ALSO_PRIVATE = tuple(map(ip_network, ("192.0.0.0/24", "2001::/23", "168.63.129.16/32")))


def is_public(text: str) -> bool:
    """Whether an address is on the public internet, and not one that only this host can reach."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(str(IPv4Address(address.packed[-4:])))
        if carried := address.ipv4_mapped or address.sixtofour:
            return is_public(str(carried))
        if address not in _GLOBAL_UNICAST:
            return False
    is_special = address.is_multicast or any(address in network for network in _ALSO_PRIVATE)
    return address.is_global and not is_special


class _Target(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str


def _resolve(host: str) -> Sequence[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


@dataclass(frozen=True)
class Fetcher:
    """Downloads a picture or a video over HTTP, within its limits."""

    limits: MediaLimits
    resolve: Callable[[str], Sequence[str]] = _resolve
    connect: Callable[[tuple[str, int], float], socket.socket] = socket.create_connection

    def fetch(self, url: str) -> bytes:
        deadline = time.monotonic() + self.limits.fetch_seconds
        try:
            for _ in range(MAX_REDIRECTS + 1):
                with self._get(_parse(url), deadline) as reply:
                    location = reply.getheader("Location")
                    if reply.status not in _REDIRECTS or not location:
                        body = self._read(reply)
                        _seconds_until(deadline)  # a body that was cut off can look whole
                        return body
                url = urljoin(url, quote(location, string.punctuation, "latin-1"))
        except (OSError, http.client.HTTPException, futures.TimeoutError) as error:
            if time.monotonic() < deadline:
                raise BadMedia(f"could not be fetched ({_reason(error)})") from None
            raise BadMedia(
                f"did not arrive within {self.limits.fetch_seconds:g} s: send it as a data: URL, "
                "or raise --media-fetch-timeout"
            ) from None
        except ValueError:
            raise BadMedia("has, or redirects to, a URL that is not valid") from None
        raise BadMedia(f"redirects more than {MAX_REDIRECTS} times")

    @contextmanager
    def _get(self, target: _Target, deadline: float) -> Iterator[http.client.HTTPResponse]:
        plain = self._open(self._addresses(target.host, deadline), target.port, deadline)
        connection = http.client.HTTPConnection(target.host, target.port)
        connection.default_port, connection.sock = _PORTS[target.scheme], plain
        with closing(connection), _cut_off(plain, deadline):
            if target.scheme == "https":
                connection.sock = _tls().wrap_socket(plain, server_hostname=target.host)
            connection.request("GET", target.path, headers=_HEADERS)
            with connection.getresponse() as reply:
                yield reply

    def _addresses(self, host: str, deadline: float) -> Sequence[str]:
        allowed = self.limits.hosts
        is_listed = host != "*" and host.removesuffix(".") in allowed
        if allowed and not is_listed and "*" not in allowed:
            raise BadMedia(f"is on {host!r:.80}, which --allowed-media-domains does not list")
        addresses = self._resolve_by(host, deadline)
        if not is_listed and not all(map(is_public, addresses)):
            raise BadMedia(
                f"is on {host!r:.80}, which is not a public address: send it as a data: URL, or "
                "list that host in --allowed-media-domains"
            )
        return addresses

    def _resolve_by(self, host: str, deadline: float) -> Sequence[str]:
        """Resolve a name by the deadline. A slow resolver cannot be interrupted, and ends alone."""
        answer: futures.Future[Sequence[str]] = futures.Future()

        def ask() -> None:
            try:
                answer.set_result(self.resolve(host))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, name="stoker-resolve", daemon=True).start()
        return answer.result(_seconds_until(deadline))

    def _open(self, addresses: Sequence[str], port: int, deadline: float) -> socket.socket:
        """Connect to the first address that answers. A silent one leaves time for the next."""
        for address in addresses[:-1]:
            with suppress(OSError):
                return self.connect((address, port), _seconds_until(deadline) / 3)
        return self.connect((addresses[-1], port), _seconds_until(deadline))

    def _read(self, reply: http.client.HTTPResponse) -> bytes:
        if reply.status != 200:
            raise BadMedia(f"could not be fetched (HTTP status {reply.status})")
        self.limits.check_bytes(reply.length or 0)
        # An object store sends a file as it was stored, whatever the request accepts.
        is_packed = reply.getheader("Content-Encoding", "").lower() == "gzip"
        body, stream = bytearray(), gzip.GzipFile(fileobj=reply) if is_packed else reply
        try:
            while chunk := stream.read(_CHUNK_BYTES):
                body += chunk
                self.limits.check_bytes(len(body))
        except (EOFError, zlib.error):
            raise gzip.BadGzipFile from None
        if reply.length:
            raise http.client.IncompleteRead(b"")
        return bytes(body)


def _parse(url: str) -> _Target:
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname:
        raise ValueError
    if parts.username is not None:
        raise BadMedia("has a URL with a user name, which is not supported: send it as a data: URL")
    path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    host = parts.hostname.encode("idna").decode()
    port = parts.port or _PORTS[parts.scheme]
    return _Target(parts.scheme, host, port, quote(path, string.punctuation))


def _seconds_until(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


@contextmanager
def _cut_off(plain: socket.socket, deadline: float) -> Iterator[None]:
    """Shut the socket at the deadline.

    A socket's own timeout is for each read, which a server that drips would never reach.
    """

    def cut() -> None:
        with suppress(OSError):
            handle.shutdown(socket.SHUT_RDWR)

    plain.settimeout(None)
    with plain.dup() as handle:  # TLS takes the original over
        timer = threading.Timer(_seconds_until(deadline), cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


def _reason(error: Exception) -> str:
    """Why a fetch failed, never in the other side's own words."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return "the reply is incomplete, or is not HTTP"
