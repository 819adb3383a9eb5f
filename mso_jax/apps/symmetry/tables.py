"""Points from a text table, as scanners and spreadsheets write it."""

import csv
import io
import itertools
import re

import numpy as np

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*|,\d+)?|[.,]\d+)([eE][-+]?\d+)?")
_NO_POINT = re.compile(r'[\s,;|"\x1a]*$|\s*(//|#(?![A-Z]+[/!?]))')  # blank, or a comment but not a #REF!
_SEPARATORS = (";", "|", None, "\t", ",")  # the comma last, because beside any other it is a decimal sign
_MOST_HEADER_LINES = 1000


def _fields(line: str, separator: str | None) -> list[str]:
    fields = line.split() if separator is None else next(csv.reader([line], delimiter=separator), [])
    return [field.strip().strip('"') for field in fields]


def _named_columns(header: str, separator: str | None) -> list[int] | None:
    names = [re.sub(r"\s*[(\[].*", "", name).lower() for name in _fields(header.lstrip("#/ "), separator)]
    names = [name for name in names if name or separator]  # a unit set apart by a space is no column
    return [names.index(axis) for axis in "xyz"] if {*"xyz"} <= {*names} else None


def _layout(text: str) -> tuple[int, str | None, list[int]]:
    """The number of lines above the first point, the separator, and the columns of x, y and z."""
    header = ""
    for number, line in enumerate(itertools.islice(io.StringIO(text[: 2**20]), _MOST_HEADER_LINES)):
        line = line[: csv.field_size_limit()].rstrip("\n")
        for separator in _SEPARATORS:
            fields, named = _fields(line, separator), _named_columns(header, separator)
            columns = named or [0, 1, 2]
            numbers = sum(bool(_NUMBER.fullmatch(fields[column])) for column in columns if column < len(fields))
            # Under a header, a first point with one bad number is still a point.
            if not _NO_POINT.match(line) and numbers >= (2 if named else 3):
                return number, separator, columns
        header = line if any(_named_columns(line, separator) for separator in _SEPARATORS) else header
    raise ValueError("no line starts with three numbers, and no header names the columns x, y and z")


def read_points(text: str) -> np.ndarray:
    """The columns named x, y and z, or else the first three. Lines above the first point are skipped."""
    text = text.replace("\N{MINUS SIGN}", "-")
    skipped, separator, columns = _layout(text)
    rows = [line for line in text.split("\n")[skipped:] if not _NO_POINT.match(line)]
    if separator == "," and not skipped and re.fullmatch(r"([-+]?\d+,){5}[-+\d,]+", rows[0]) and "." not in text:
        raise ValueError(
            f"the commas of {rows[0]!r} may part columns or mark decimals; "
            "add a line that names the columns, or use decimal points"
        )
    marks: dict[str, str] = {}

    def number(field: str) -> float:
        marks["," if "," in field else "." if "." in field else ""] = field
        return float(field.replace(",", "."))

    points = np.loadtxt(
        rows, comments=None, delimiter=separator, usecols=columns, converters=number, quotechar='"', ndmin=2
    )
    if "," in marks and "." in marks:
        raise ValueError(
            f"it has both {marks[',']} and {marks['.']}, so a comma may mark decimals or thousands; "
            "use one decimal sign and no thousands separator"
        )
    return points
