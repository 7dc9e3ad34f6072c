"""From the --ssl flags to a TLS context, or to a sentence that names the file at fault."""

from __future__ import annotations

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stoker.config.server import ServerArgs
from stoker.errors import Problems, StartError


def tls_context(args: ServerArgs) -> ssl.SSLContext:
    """The server's TLS context. Raises `StartError`."""
    certificate = _check_files(args)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # OpenSSL has one error for a bad certificate and for a bad key, so try the first alone.
    with _or_else(f"--ssl-certfile {certificate} holds no certificate in PEM form."):
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(certificate)
    _load_key(context, certificate, args)
    context.verify_mode = ssl.VerifyMode(args.ssl_cert_reqs)
    if args.ssl_ca_certs:
        with _or_else(f"--ssl-ca-certs {args.ssl_ca_certs} holds no certificate in PEM form."):
            context.load_verify_locations(args.ssl_ca_certs)
    if args.ssl_ciphers:
        with _or_else(f"--ssl-ciphers {args.ssl_ciphers} names no cipher that OpenSSL has."):
            context.set_ciphers(args.ssl_ciphers)
    return context


def _check_files(args: ServerArgs) -> str:
    """Returns the certificate's path."""
    if args.ssl_certfile is None:
        raise StartError("The other --ssl flags need --ssl-certfile.")
    problems = Problems()
    if args.ssl_cert_reqs and not args.ssl_ca_certs:
        problems.append("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against.")
    for flag, path in (
        ("--ssl-certfile", args.ssl_certfile),
        ("--ssl-keyfile", args.ssl_keyfile),
        ("--ssl-ca-certs", args.ssl_ca_certs),
    ):
        try:
            if path:
                Path(path).open("rb").close()
        except OSError as error:
            problems.append(f"Cannot read {flag} {path}: {error.strerror}.")
    problems.raise_if_any()
    return args.ssl_certfile


def _load_key(context: ssl.SSLContext, certificate: str, args: ServerArgs) -> None:
    key = args.ssl_keyfile or certificate
    problem = f"{key} holds no private key in PEM form; name one with --ssl-keyfile."

    def password() -> str:  # without this, OpenSSL would wait for one on the terminal
        nonlocal problem
        problem = f"The key in {key} is encrypted; give its password as --ssl-keyfile-password."
        return args.ssl_keyfile_password or ""

    try:
        context.load_cert_chain(certificate, key, password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"The key in {key} is not that of the first certificate in {certificate}."
        elif error.reason and error.reason.endswith(("_TOO_SMALL", "_TOO_WEAK")):
            problem = f"OpenSSL finds the certificate {certificate} too weak; issue a new one."
        raise StartError(problem) from None


@contextmanager
def _or_else(problem: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise StartError(problem) from None
