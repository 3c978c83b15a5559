"""Names and paths come from files that anyone may have written, so messages escape them."""

import re

# As the command: controls, line separators, the marks that make a line read in another order, and
# the surrogates that stand for bytes that are not UTF-8.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A message's own lines end a sentence or are indented, or come before one that is.
_OWN_LINE = re.compile(r"^(?:  .*|.*[.:]|.*(?=\n  ))\n", re.MULTILINE)


def _escape(found: re.Match[str]) -> str:
    code = ord(found[0])
    if code < 0x80 or 0xDC80 <= code <= 0xDCFF:
        return {"\n": r"\n", "\t": r"\t"}.get(found[0], rf"\x{code & 0xFF:02x}")
    return rf"\u{code:04x}"


def printable(text: str) -> str:
    """One line with no control character. Escaping it again changes nothing."""
    return _CONTROL.sub(_escape, text)


def printable_message(text: str) -> str:
    """The same for a whole message, which keeps its own line breaks."""
    breaks = {line.end() - 1 for line in _OWN_LINE.finditer(text)}
    return _CONTROL.sub(lambda found: "\n" if found.start() in breaks else _escape(found), text)
