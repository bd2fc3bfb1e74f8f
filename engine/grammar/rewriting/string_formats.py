"""Patterns for string formats: the standard's, OpenAPI's, Pydantic's and Zod's. Each matches only valid values.

A format that is in neither table is a note, as the standard has it, and constrains nothing.
"""

BUILT_IN = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")  # llguidance's

_HEX = "[0-9a-fA-F]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"({_BYTE}\.){{3}}{_BYTE}"
_GROUP = f"{_HEX}{{1,4}}"
_SHORTENED = (
    (f"({_GROUP}:){{{before}}}:" if before else "::") + (f"({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" * (before < 7))
    for before in range(8)
)
_IPV6 = f"(({_GROUP}:){{7}}{_GROUP}|{'|'.join(_SHORTENED)})"
_IPV4_RANGE, _IPV6_RANGE = f"{_IPV4}/(3[0-2]|[12]?[0-9])", f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_EMAIL = rf"[\w+-]+(\.[\w+-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,63}}"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([1-9][0-9]{{3}}-{_DAY}|(19|20)(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_SIGN = rf"([\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = f"({_SIGN}|[:@])"
_QUERY = rf"(\?({_SEGMENT}|[/?])*)?(#({_SEGMENT}|[/?])*)?"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
_NETWORK_PATH = rf"//(({_SIGN}|:)*@)?({_SIGN}*|\[{_IPV6}\])(:[0-9]*)?(/{_SEGMENT}*)*"
_PATH = f"({_SEGMENT}+(/{_SEGMENT}*)*)?"
_URI = f"{_SCHEME}({_NETWORK_PATH}|/?{_PATH}){_QUERY}"
_REFERENCE = f"{_URI}|({_NETWORK_PATH}|/{_PATH}|(({_SIGN}|@)+(/{_SEGMENT}*)*)?){_QUERY}"
_POINTER = "(/([^/~]|~[01])*)*"
_BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_ATOM = r"([^\\\[\]()|*+?{}^$]|\\[dDwWsS.\\\[\]()|*+?{}^$/]|\[\^?(a-z|A-Z|0-9|a-f|A-F|\\[dws]|[\w .,:/@+%])+-?\])"
_COUNT = r"([*+?]|\{[0-9]{1,3},?\})?"

_UNANCHORED = {
    "date-time": f"{_DATE}T{_TIME}",
    "date": _DATE,
    "time": _TIME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4network", "ipv4interface", "cidrv4"), _IPV4_RANGE),
    **dict.fromkeys(("ipv6network", "ipv6interface", "cidrv6"), _IPV6_RANGE),
    **dict.fromkeys(("ipvanynetwork", "ipvanyinterface"), f"{_IPV4_RANGE}|{_IPV6_RANGE}"),
    **dict.fromkeys(("hostname", "idn-hostname"), _HOST),
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
    **dict.fromkeys(("uri", "iri", "url", "multi-host-uri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _REFERENCE),
    "uri-template": rf"([\w.~!$&()*+,;=:@/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "regex": rf"\^?(({_ATOM}|\((\?:)?({_ATOM}{_COUNT}|\|)*\)){_COUNT}|\|)*\$?",
    **dict.fromkeys(("uuid", "guid"), f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"),
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _BASE64),
    "base64url": _BASE64.replace("+/", "_-"),
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
}
PATTERNS = {name: f"^({pattern})$" for name, pattern in _UNANCHORED.items()}
