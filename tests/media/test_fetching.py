"""The URL guard. Names are looked up in a table, and every connection goes to the test's site."""

import socket
import ssl
import threading
from dataclasses import replace
from ipaddress import ip_address
from urllib.parse import quote

import pytest
import trustme

from stoker.multimodal.fetching import Fetcher, is_public
from stoker.multimodal.limits import BadMedia
from tests.media.drawing import LIMITS
from tests.media.site import PICTURE, serving

PUBLIC, OTHER_PUBLIC, PRIVATE = "44.1.2.3", "2a00:1::1", "10.0.0.7"
NAMES = {
    "photos.test": [PUBLIC],
    "cdn.test": [OTHER_PUBLIC],
    "inner.test": [PRIVATE],
    "mixed.test": [PUBLIC, PRIVATE],
}


class Network:
    def __init__(self, site):
        self.site, self.dialled = site, []

    def resolve(self, host):
        try:
            return NAMES.get(host) or [str(ip_address(host))]
        except ValueError:
            raise socket.gaierror(-2, "Name or service not known") from None

    def connect(self, address, timeout):
        self.dialled.append(address)
        return socket.create_connection(self.site.server_address, timeout)

    def fetch(self, url, **limits):
        return Fetcher(replace(LIMITS, **limits), self.resolve, self.connect).fetch(url)


@pytest.fixture
def network():
    with serving() as site:
        yield Network(site)


def via_redirect(url):
    return f"http://photos.test/to?{quote(url)}"


def test_which_addresses_are_public():
    private = """
        0.0.0.0 127.0.0.1 127.9.9.9 10.1.1.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1
        192.0.0.100 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%eth0
        fc00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1
        2002:a00:1:: 2001::1 2001:db8::1
    """
    assert not [address for address in private.split() if is_public(address)]
    assert all(map(is_public, [PUBLIC, OTHER_PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}"]))


def test_it_connects_to_the_address_that_it_checked(network):
    answers = iter([[PUBLIC], [PRIVATE]])
    network.resolve = lambda host: next(answers)
    assert network.fetch("http://Photos.test:81/picture?é f#part") == PICTURE
    assert network.dialled == [(PUBLIC, 81)]
    assert network.site.asked == [("photos.test:81", "/picture?%C3%A9%20f")]


@pytest.mark.parametrize(
    "host", ["inner.test", "mixed.test", "127.0.0.1", "169.254.1.1", "[::1]", "[::ffff:10.0.0.1]"]
)
def test_a_private_address_is_never_dialled(host, network):
    for url in (f"http://{host}/picture", via_redirect(f"http://{host}/picture")):
        with pytest.raises(BadMedia, match="not a public address") as refusal:
            network.fetch(url)
        assert PRIVATE not in str(refusal.value)
    assert network.dialled == [(PUBLIC, 80)]


def test_redirects(network):
    assert network.fetch(via_redirect("//cdn.test/picture")) == PICTURE
    assert network.dialled == [(PUBLIC, 80), (OTHER_PUBLIC, 80)]
    with pytest.raises(BadMedia, match="redirects more than"):
        network.fetch(via_redirect(""))


def test_gzip_is_unpacked_within_the_limit(network):
    assert network.fetch("http://photos.test/packed") == PICTURE + bytes(10**4)
    with pytest.raises(BadMedia, match="is larger than"):
        network.fetch("http://photos.test/packed", max_bytes=len(PICTURE) + 5000)
    with pytest.raises(BadMedia, match="could not be fetched"):
        network.fetch("http://photos.test/packed?100")


def test_the_flag_allows_its_hosts_and_no_other(network):
    assert network.fetch("http://inner.test/picture", hosts=["inner.test"]) == PICTURE
    assert network.fetch(via_redirect("//inner.test/picture"), hosts=["inner.test", "*"]) == PICTURE
    with pytest.raises(BadMedia, match="does not list"):
        network.fetch(via_redirect("//cdn.test/picture"), hosts=["photos.test"])
    with pytest.raises(BadMedia, match="not a public address"):
        network.fetch("http://mixed.test/picture", hosts=["inner.test", "*"])


def test_the_next_address_is_tried(network):
    def connect(address, timeout):
        if address[0] == OTHER_PUBLIC:
            raise ConnectionRefusedError
        return network.connect(address, timeout)

    fetcher = Fetcher(LIMITS, lambda _: [OTHER_PUBLIC, PUBLIC], connect)
    assert fetcher.fetch("http://photos.test/picture") == PICTURE


@pytest.mark.parametrize(
    ("url", "sentence"),
    [
        ("http://photos.test/absent", "HTTP status 404"),
        ("http://photos.test/picture?99999999", "--max-media-bytes"),
        ("http://photos.test/endless", "--max-media-bytes"),
        ("http://photos.test/picture?99999", "incomplete"),
        ("http://photos.test/other", "is not HTTP"),
        ("http://nowhere.test/", "not known"),
        ("http://me:word@photos.test/picture", "user name"),
        ("http:///picture", "not valid"),
        ("http://photos.test:99999/", "not valid"),
        ("http://[photos.test/", "not valid"),
        (via_redirect("file:///a.png"), "not valid"),
    ],
)
def test_failures_are_sentences(url, sentence, network):
    with pytest.raises(BadMedia, match=sentence):
        network.fetch(url)


@pytest.mark.parametrize("page", ["drip?headers", "drip?body", "held"])
def test_the_time_limit_is_for_the_whole(page, network):
    with pytest.raises(BadMedia, match="--media-fetch-timeout"):
        network.fetch(f"http://photos.test/{page}", fetch_seconds=0.1)


def test_the_time_limit_covers_the_resolver(network):
    over = threading.Event()
    network.resolve = lambda host: over.wait()
    with pytest.raises(BadMedia, match="--media-fetch-timeout"):
        network.fetch("http://photos.test/picture", fetch_seconds=0.05)
    over.set()


def test_a_certificate_must_be_for_the_name(monkeypatch):
    authority, server = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("photos.test").configure_cert(server)
    client = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    monkeypatch.setattr("stoker.multimodal.fetching._tls", lambda: client)
    with serving(server) as site:
        network = Network(site)
        assert network.fetch("https://photos.test/picture") == PICTURE
        assert (network.dialled, site.asked) == ([(PUBLIC, 443)], [("photos.test", "/picture")])
        with pytest.raises(BadMedia, match="certificate"):
            network.fetch("https://cdn.test/picture")
