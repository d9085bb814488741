"""The string formats of the standard and of pydantic, each as a pattern that follows the grammar of its RFC."""

BEYOND_GRAMMARS = ("regex", "idn-hostname")

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?([Zz]|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"  # as in ISO 8601 and pydantic, a unit may be skipped
_DAYS = r"(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_GROUPS = f"({_GROUP}:{_GROUP}|{_IPV4})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_BEYOND_ASCII = (
    r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd\U00030000-\U0003fffd"
)
_POINTER = "(/([^/~]|~[01])*)*"
_VARIABLE = rf"(\w|%{_HEX}{{2}})(\.?(\w|%{_HEX}{{2}}))*(:[1-9]\d{{0,3}}|\*)?"


def _ipv6() -> str:
    endings = [*(f"({_GROUP}:){{{count}}}{_LAST_GROUPS}" for count in (5, 4, 3, 2, 1, 0)), _GROUP, ""]
    starts = ["", *(f"(({_GROUP}:){{0,{most}}}{_GROUP})?" for most in range(7))]
    shortened = (f"{start}::{ending}" for start, ending in zip(starts, endings, strict=True))
    return f"(({_GROUP}:){{6}}{_LAST_GROUPS}|{'|'.join(shortened)})"


def _email(letters: str) -> str:
    atom = rf"[\w!#$%&'*+/=?^`{{|}}~{letters}-]+"
    label = f"[a-zA-Z0-9{letters}]+(-+[a-zA-Z0-9{letters}]+)*"
    return rf'({atom}(\.{atom})*|"([ !#-\[\]-~]|\\[ -~])*")@({label}(\.{label})*|\[({_IPV4}|IPv6:{_ipv6()})\])'


def _uri(letters: str, relative: bool) -> str:
    def one(more: str) -> str:
        return rf"([\w.~!$&'()*+,;={letters}{more}-]|%{_HEX}{{2}})"

    literal = rf"\[({_ipv6()}|v{_HEX}+\.[\w.~!$&'()*+,;=:-]+)\]"
    segments = f"(/{one(':@/')}*)?"
    rooted = rf"//({one(':')}*@)?({literal}|{one('')}*)(:\d*)?{segments}|/({one(':@')}+{segments})?|"
    paths = f"[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{one(':@')}+{segments})"
    if relative:
        paths += f"|{rooted}|{one('@')}+{segments}"
    return rf"({paths})(\?{one(':@/?')}*)?(#{one(':@/?')}*)?"


def _base64(symbols: str) -> str:
    digit = f"[A-Za-z0-9{symbols}]"
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|\d+W)",
    "email": _email(""),
    "idn-email": _email(_BEYOND_ASCII),
    "hostname": rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri(_BEYOND_ASCII, relative=False),
    "iri-reference": _uri(_BEYOND_ASCII, relative=True),
    "uri-template": rf"([!#$&(-;=?-\[\]_a-z~{_BEYOND_ASCII}]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
}
