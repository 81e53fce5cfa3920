"""The rows of a CSV file, as trainers and spreadsheets write them."""

import csv
import json
from collections.abc import Iterator


def rows(content: bytes) -> Iterator[dict[str, str]]:
    """A last row with fewer fields than the header is still being written, and is left out."""
    text = content.decode(json.detect_encoding(content))
    lines = [line for line in text.splitlines() if line.strip()]
    delimiter = max(",;\t", key=lines[0].count) if lines else ","
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    header = [cell.strip() for cell in next(reader, [])]
    for row in reader:
        if reader.line_num < len(lines) or len(row) >= len(header) or text.endswith(("\n", "\r")):
            # Where the semicolon separates, the comma is the decimal sign.
            cells = [cell.replace(",", ".") for cell in row] if delimiter == ";" else row
            yield dict(zip(header, map(str.strip, cells), strict=False))
