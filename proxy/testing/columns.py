"""How August reads a namespace: it guesses the columns anew each time, from the first files only."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from proxy.testing.chunks import Chunk
from proxy.testing.javascript import stringify
from proxy.testing.shapes import Shape, Struct, clashing_name, fits, merge_all, moments_in, read_as

SAMPLED_FILES = 32

# Beyond these DuckDB reads the attributes as a map, which takes any name, and not as a struct.
_MAX_STRUCT_FIELDS = 200
_MIN_FIELD_FREQUENCY = 0.1


@dataclass(frozen=True)
class Columns:
    content: Shape
    attributes: Shape
    is_map: bool
    error: str | None
    """Why no query can run, not even the one for keys."""
    blind: bool
    """Whether a query for whole records fails."""

    @classmethod
    def guess(cls, chunks: list[Chunk]) -> "Columns":
        sample = chunks[:SAMPLED_FILES]
        content = merge_all([chunk.content for chunk in sample])
        attributes = merge_all([chunk.attributes for chunk in sample])
        is_map = _reads_as_map(sample)
        as_read = _values(attributes) if is_map else attributes
        error = _error(chunks, as_read)
        readable = _formats_agree(content, as_read) and all(
            fits(its_content, content)
            and fits(_values(its_attributes) if is_map else its_attributes, as_read)
            for its_content, its_attributes in {(chunk.content, chunk.attributes) for chunk in chunks}
        )
        return cls(content, attributes, is_map, error, blind=error is not None or not readable)

    def read_attributes(self, attributes: Any) -> Any:
        if not self.is_map or not isinstance(attributes, dict):
            return read_as(attributes, self.attributes)
        if _values(self.attributes) not in ("null", "json"):
            return attributes
        # A map of mixed values holds them as JSON text, and the strings keep their quotes.
        return {
            name: stringify(value).decode() if isinstance(value, str) else value
            for name, value in attributes.items()
        }


def _reads_as_map(sample: list[Chunk]) -> bool:
    names: Counter[str] = Counter()
    for chunk in sample:
        names.update(chunk.attribute_names)
    if not names or len(names) > _MAX_STRUCT_FIELDS:
        return True
    records = sum(len(chunk.records) for chunk in sample)
    return names.total() / len(names) / records <= _MIN_FIELD_FREQUENCY


def _values(attributes: Shape) -> Shape:
    """The one type that all the values of a map share."""
    return merge_all([shape for _, shape in attributes.fields] if isinstance(attributes, Struct) else [])


def _formats_agree(content: Shape, attributes: Shape) -> bool:
    """DuckDB settles on one date format and one timestamp format for all columns together."""
    moments = moments_in(content) | moments_in(attributes)
    return len(moments) == len({moment.kind for moment in moments})


def _error(chunks: list[Chunk], attributes: Shape) -> str | None:
    if chunks and "'" in chunks[0].path:
        # File names are pasted into the SQL unescaped.
        return "Parser Error: syntax error"
    if broken := next((chunk for chunk in chunks if chunk.malformed), None):
        return f'Invalid Input Error: Malformed JSON in file "{broken.path}"'
    if name := clashing_name(attributes):
        return f'Not implemented Error: Duplicate name "{name}" in struct auto-detected in JSON'
    return None
