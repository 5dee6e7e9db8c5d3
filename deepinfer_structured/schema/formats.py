"""The values of `format` that are enforced. Each pattern holds the format's everyday forms."""

_YEAR = "(?:[1-9][0-9]{3})"
_FOURS = "(?:[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[1-9][0-9](?:0[48]|{_FOURS})|{_FOURS}00)"
_MONTH_AND_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_CLOCK})"

_N = "[0-9]{1,4}"
_HOURS = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"(?:{_GROUP}:){{7}}{_GROUP}", f"::(?:{_GROUP}(?::{_GROUP}){{0,6}})?"]
    + [f"(?:{_GROUP}:){{{n}}}:(?:{_GROUP}(?::{_GROUP}){{0,{6 - n}}})?" for n in range(1, 7)]
)

_LABEL = "[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*"
_DOMAIN = rf"(?:{_LABEL}\.)+[a-zA-Z]{{2,12}}"
_HOSTNAME = rf"(?=.{{1,63}}$){_LABEL}(?:\.{_LABEL})*"
_MAILBOX = r"[a-zA-Z0-9_+-]+(?:\.[a-zA-Z0-9_+-]+)*"
_EMAIL = f"{_MAILBOX}@{_DOMAIN}"
_PORT = "(?::[1-9][0-9]{0,3})?"
_URI_CHARACTER = f"(?:[a-zA-Z0-9._~!$&()*+,;=:@/-]|%{_HEX}{{2}})"
_PATH = rf"(?:/{_URI_CHARACTER}*)?(?:\?{_URI_CHARACTER}*)?(?:#{_URI_CHARACTER}*)?"
_URI = f"[a-z][a-z0-9+.-]*://(?:{_DOMAIN}|localhost){_PORT}{_PATH}"
_URI_REFERENCE = f"{_URI}|(?!//)[a-zA-Z0-9._~-]*{_PATH}"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uri": _URI,
    "iri": _URI,
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
}

# To count the length of these formats as a whole takes too many states. Here each part is matched
# on its own and has a limit, and the limits add up to no more than `SHORT_FORMAT_LENGTH`.
SHORT_FORMAT_LENGTH = 254
_SHORT_DOMAIN = rf"(?=.{{1,63}}$)(?:{_LABEL}\.)+[a-zA-Z]{{2,}}"
_SHORT_EMAIL = (rf"(?=.{{1,64}}$){_MAILBOX}", "@", _SHORT_DOMAIN)
_SHORT_URI = (
    "[a-z][a-z0-9]{0,9}://",
    f"{_SHORT_DOMAIN}|localhost",
    _PORT,
    "(?:/[a-zA-Z0-9._~!$&()*+,;=:@/?-]{0,172})?",
)
SHORT_FORMATS = {
    "email": _SHORT_EMAIL,
    "idn-email": _SHORT_EMAIL,
    "uri": _SHORT_URI,
    "iri": _SHORT_URI,
}
