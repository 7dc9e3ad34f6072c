"""The values of `format` that are enforced, as patterns for a whole string.

They are JSON Schema's own, and those that pydantic adds. Some leave out rare forms on which
validators differ, such as leap seconds. Any other format only describes, as the standard says.
"""

from __future__ import annotations

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M)?(?:\d+S)?|\d+M(?:\d+S)?|\d+S)"
_DAYS = r"(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)"

_HEX = "[0-9a-fA-F]"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_V4_PREFIX, _V6_PREFIX = r"/(?:3[0-2]|[12]?\d)", r"/(?:12[0-8]|1[01]\d|[1-9]?\d)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_HOST}|\[{_IPV4}\])"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_BEYOND_ASCII = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{1fffd}\u{20000}-\u{2fffd}"
_VARIABLE = r"\w+(?:\.\w+)*(?:\*|:[1-9]\d{0,3})?"


def _ipv6() -> str:
    def groups(least: int, most: int) -> str:
        return f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{least - 1},{most - 1}}}" if most else ""

    shortened = (f"{groups(n, n)}::(?:{groups(1, 7 - n)})?" for n in range(8))
    return f"(?:{'|'.join([groups(8, 8), *shortened, f'::(?:[fF]{{4}}:)?{_IPV4}'])})"


def _uri(letters: str, *, may_be_relative: bool) -> str:
    def text(more: str) -> str:
        return rf"(?:[\w.~!$&'()*+,;={letters}{more}-]|%{_HEX}{{2}})"

    segments = f"(?:/{text(':@')}*)*"
    authority = rf"//(?:{text(':')}*@)?(?:\[{_IPV6}\]|{text('')}*)(?::\d*)?{segments}"
    path = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{authority}|/?(?:{text(':@')}+{segments})?)"
    if may_be_relative:
        path += f"|{authority}|/(?:{text(':@')}+{segments})?|(?:{text('@')}+{segments})?"
    return rf"(?:{path})(?:\?{text(':@/?')}*)?(?:#{text(':@/?')}*)?"


def _uuid(version: str, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _regex(depth: int) -> str:
    """A regex whose groups nest no deeper. Its ranges are those that are surely in order."""
    escape = r"\\[dwsDWSnrt!-/:-@\[-^`{-~]"
    member = rf"(?:a-[f-z]|A-[F-Z]|0-\d|[1-8]-9|[^\\\[\]^-]|{escape})"
    group = rf"|\((?:\?[:=!])?{_regex(depth - 1)}\)" if depth else ""
    atom = rf"(?:[^\\\[\](){{}}*+?|^$]|{escape}|\[\^?{member}+-?\]{group})"
    count = r"(?:[*+?]|\{(?:\d{1,3},?|\d,[1-9]\d{1,2}|[01],[1-9]|[2-4],[4-9]|[5-7],[7-9])\})"
    return rf"(?:[|^$]|\\b|{atom}(?:{count}\??)?)*"


_IPV6 = _ipv6()
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d+W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOST,
    "idn-hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{
        f"ip{version}{kind}": pattern
        for kind in ("network", "interface")
        for version, pattern in {
            "v4": f"{_IPV4}(?:{_V4_PREFIX})?",
            "v6": f"{_IPV6}(?:{_V6_PREFIX})?",
            "vany": f"{_IPV4}(?:{_V4_PREFIX})?|{_IPV6}(?:{_V6_PREFIX})?",
        }.items()
    },
    "uri": _uri("", may_be_relative=False),
    "uri-reference": _uri("", may_be_relative=True),
    "iri": _uri(_BEYOND_ASCII, may_be_relative=False),
    "iri-reference": _uri(_BEYOND_ASCII, may_be_relative=True),
    "uri-template": (
        rf"(?:[\w!#$&()*+,./:;=?@\[\]~-]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
    ),
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
    "regex": _regex(3),
    "base64": "(?:[a-zA-Z0-9+/]{4})*(?:[a-zA-Z0-9+/]{2}==|[a-zA-Z0-9+/]{3}=)?",
}
