"""Join the segments of a LabVIEW measurement file, each of which has a header of its own."""

from collections.abc import Iterator

from workbench.data.reading.cells import is_blank
from workbench.data.reading.rows import Row, Splitter

SEGMENT = "segment"
_TITLE, _END = "LabVIEW Measurement", "***End_of_Header***"


def segments_in(text: str) -> int:
    """The number of segments, or 0 if it is not a LabVIEW file. The first header is the file's."""
    return text.count(_END) - 1 if text.startswith(_TITLE) else 0


def separator_of(text: str) -> str | None:
    """The separator that follows LabVIEW's title, or None for any other file."""
    return next((x for x in "\t," if text.startswith(_TITLE + x)), None)


def joined(splitter: Splitter) -> Iterator[Row]:
    """The columns' names and the data rows, with a last column that counts the segments."""
    segment, width, in_header = 0, 0, False
    for line, cells in splitter():
        first = cells[0] if cells else ""
        is_field = first[:1].isalpha() and not is_blank(first)  # Data begin with a time, if any.
        if first == "X_Value":
            width = width or len(cells)
            yield line, [*cells, SEGMENT]
        elif is_field or first == _END:
            segment, in_header = segment + (first == "Channels"), is_field
        elif any(cells) and not in_header:
            # LabVIEW leaves out an empty comment, which is the last of its columns.
            yield line, [*cells, *[""] * (len(cells) < width), str(segment)]
