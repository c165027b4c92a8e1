"""Bytes to text."""

import logging

import chardet

from probekit.errors import ProbekitError

log = logging.getLogger(__name__)

_SELF_EVIDENT = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
# Each further code page is one more that a short Western file can be taken for.
_GUESSED = (
    *("utf-16-le", "utf-16-be", "cp932", "euc-jp", "gb18030", "big5", "cp949"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "koi8-r", "mac-roman"),
)


def decode(content: bytes, encoding: str | None) -> str:
    """Decode with the named encoding, or else the detected one. A note names an encoding that is a guess."""
    detected = None
    if encoding is None:
        detected = chardet.detect(
            content,
            max_bytes=len(content) + 1,
            include_encodings=_SELF_EVIDENT + _GUESSED,
            compat_names=False,
            no_match_encoding=None,
        )["encoding"]
        encoding = detected or "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ProbekitError(
            f"Line {line} is not valid {encoding}: the file is damaged, binary or in another encoding. "
            "Save it as UTF-8, or name its encoding with --encoding."
        ) from None
    if detected and detected not in _SELF_EVIDENT:
        log.warning("The file is not UTF-8; read it as %s. If letters look wrong, set --encoding.", detected)
    text = text.rstrip("\x00\x1a")  # padding, and DOS's end-of-file mark
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise ProbekitError(f"Line {line} holds a NUL character. Remove it, or set --encoding.")
    # Files that were joined carry a byte-order mark at the start of each part.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")
