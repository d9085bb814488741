"""String formats, each as a pattern for its common forms: whatever matches is valid, though not the reverse."""

_YEAR = r"([1-9]\d{3})"
_LEAP_YEAR = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_CLOCK})"
_COUNT = r"\d{1,5}"
_HOURS = rf"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DAYS = rf"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
# Each repetition within another divides the room that a `maxLength` leaves, so these patterns nest few.
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_EMAIL = rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,}}"
_URI_TEXT = "[a-zA-Z0-9._~!$&'()*+,;=:@/?-]*"
_URI_PART = f"{_URI_TEXT}((%{_HEX}{{2}})+{_URI_TEXT})*"
_HOST = rf"(([a-zA-Z0-9][a-zA-Z0-9-]*\.)*[a-zA-Z][a-zA-Z0-9-]*|{_IPV4})"
_PORT = r"([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_URI = (
    f"([a-z][a-z0-9+.-]*://{_HOST}(:{_PORT})?([/?]{_URI_PART})?|(file:///|(mailto|urn|tel|data):[a-zA-Z0-9+]){_URI_PART})"
    f"(#{_URI_TEXT})?"
)


def _groups(low: int, high: int) -> str:
    group = f"{_HEX}{{1,4}}"
    return f"({group}(:{group}){{{max(low - 1, 0)},{high - 1}}}){'' if low else '?'}" if high else ""


def _base64(symbols: str) -> str:
    digit = f"[A-Za-z0-9{symbols}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8))])

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uri": _URI,
    "url": _URI,
    "iri": _URI,
    "uri-reference": f"{_URI}|/([a-zA-Z0-9]{_URI_PART})?",
    "json-pointer": "(/([^/~]|~[01])*)*",
    "base64": _base64("+/"),
    "byte": _base64("+/"),
    "base64url": _base64("_-"),
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(["password", "binary", "path", "file-path", "directory-path"], r"[\s\S]*"),
}
