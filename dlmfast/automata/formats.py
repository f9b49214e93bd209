"""The formats of strings, as patterns. Each matches only valid values, and all the usual ones."""

from __future__ import annotations

_YEAR = "(000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_SECONDS = r":[0-5][0-9](\.[0-9]{1,9})?"
_TIME = f"{_MINUTE}{_SECONDS}(Z|[+-]{_MINUTE})"
_HOST = r"([A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?\.)+[A-Za-z]{2,12}"
_URI_CHARACTER = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_PORT = "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}))?"
_PATH = f"([/?]{_URI_CHARACTER}*)?(#{_URI_CHARACTER}*)?"
_URL = f"https?://({_HOST}|localhost|{_IPV4}){_PORT}{_PATH}"
_NAME = "[A-Za-z0-9._~!$&'()*+,;=-]"
_URI = f"[A-Za-z][A-Za-z0-9+.-]*:(//(({_NAME}|:)+@)?{_NAME}*{_PORT}|/?({_NAME}|[:@])+){_PATH}"
_REFERENCE = f"{_URL}|(/?{_NAME}+){_PATH}|/?(#{_URI_CHARACTER}*)?"
_EMAIL = rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}"
_LABEL = "[A-Za-z0-9](-?[A-Za-z0-9]){0,20}"
_HOSTNAME = rf"({_LABEL}\.){{0,5}}[A-Za-z](-?[A-Za-z0-9]){{0,20}}"
_POINTER = "(/([^~/]|~[01])*)*"
_ATOM = r"([A-Za-z0-9 _/@:,=.-]|\\[dswDSW./()*+?]|\[\^?(a-z|A-Z|0-9|[A-Za-z0-9_. ]|\\[dsw])+\])([*+?]|\{[0-9]\})?"
_DIGIT = "[0-9a-fA-F]"
_HEX = f"{_DIGIT}{{1,4}}"
_IPV6 = f"({_HEX}(:{_HEX}){{7}}|({_HEX}(:{_HEX}){{0,3}})?::({_HEX}(:{_HEX}){{0,2}})?)"
# RFC 3339 lets a duration skip no unit between two that it names.
_COUNT = "[0-9]{1,4}"
_DAYS = f"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_HOURS = f"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"


def _uuid(version: str, variant: str) -> str:
    return f"{_DIGIT}{{8}}-{_DIGIT}{{4}}-{version}{_DIGIT}{{3}}-{variant}{_DIGIT}{{3}}-{_DIGIT}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "uuid": _uuid(_DIGIT, _DIGIT),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    **dict.fromkeys(["email", "idn-email"], _EMAIL),
    **dict.fromkeys(["uri", "iri"], _URL),
    **dict.fromkeys(["uri-reference", "iri-reference"], _REFERENCE),
    "uri-template": r"([A-Za-z0-9._~!$&()*+,;=:@/?#-]|\{[+#./;?&]?[A-Za-z0-9_]+\*?(,[A-Za-z0-9_]+\*?)*\})*",
    **dict.fromkeys(["hostname", "idn-hostname"], _HOSTNAME),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9])(#|{_POINTER})",
    "regex": rf"\^?({_ATOM}|\(({_ATOM}|\|)+\)[*+?]?|\|)*\$?",
}
# For a string whose pattern rules out all of the above: a URI of any scheme, and Zod's time, which has no offset.
WIDER_FORMATS = {
    **dict.fromkeys(["uri", "iri", "uri-reference", "iri-reference"], _URI),
    "time": f"{_MINUTE}({_SECONDS})?",
}
# OpenAPI's formats of integers, as the bounds that they stand for.
INTEGER_FORMATS = {f"int{bits}": {"minimum": -(2 ** (bits - 1)), "maximum": 2 ** (bits - 1) - 1} for bits in (32, 64)}
