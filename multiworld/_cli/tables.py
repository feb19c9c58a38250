"""Text and tables for the terminal."""

from collections.abc import Sequence


def escape(text: str) -> str:
    """Escapes what is not printable, so that a peer's text cannot inject escape codes or lines."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def cell(value: object) -> str:
    """Quotes unusual text. Anyone can write to a store, and could inject escape codes or rows."""
    if value is None:
        return "-"
    text = str(value)
    return text if text.isprintable() and " " not in text and text else repr(text)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
