"""The items of a JSON file, one at a time. Streaming JSON libraries refuse NaN, which measurements often hold."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

CHUNK_LENGTH = 2**20  # characters
MAX_VALUE_LENGTH = 2**24  # characters in a string, a number, a run of whitespace, or a list that is not streamed
MAX_VERTEX_COUNT = 5_000_000  # in one list of coordinates
MAX_NUMBER_LENGTH = 64
TOKEN = re.compile(r"\S")
DECODER = json.JSONDecoder()
COORDINATES_KEY = "coordinates"
MEASUREMENTS_KEY = "measurements"
EMBEDDED_IMAGE_KEY = "imageData"  # LabelMe's copy of the image, in Base64
# The keys of the lists that may have any length, as a top-level list may.
STREAMED_KEYS = (COORDINATES_KEY, "features", "geometries", "childObjects", "images", "annotations", "shapes")
POSITIONS = re.compile(r"{0}(?:\s*,\s*{0})*+".format(r"\[\s*[-\d][^][]*\]"))


class ValueTooLongError(Exception):
    """A value is over a limit. The argument completes "The file has"."""


class JsonStream:
    def __init__(self, read: Callable[[int], str]) -> None:
        self._read = read
        self._text = ""
        self._offset = 0

    def iter_items(self) -> Iterator[Any]:
        """Yield the items of a list; or those under an object's "features", and then the rest of that object.

        A file may hold several such values in a row, as newline-delimited JSON does.
        """
        while opening := self._peek_token():
            if opening == "[":
                yield from (self._read_value() for _ in self._iter_members("[", "]"))
                continue
            other_members: dict[str, Any] = {}
            for _ in self._iter_members("{", "}"):
                key = self._read_value()
                self._consume_token(":")
                if key == "features" and self._peek_token() == "[":
                    for _ in self._iter_members("[", "]"):
                        other_members.setdefault("type", "FeatureCollection")
                        yield self._read_value()
                elif key == EMBEDDED_IMAGE_KEY and self._peek_token() == '"':
                    self._skip_base64()
                else:
                    other_members[key] = self._read_value(key)
            yield other_members

    def _skip_base64(self) -> None:
        self._consume_token('"')
        while (end := self._text.find('"', self._offset)) < 0:
            self._offset = len(self._text)
            if not self._read_more():
                raise ValueError("Unterminated string")
        self._offset = end + 1

    def _iter_members(self, opening: str, closing: str) -> Iterator[None]:
        """Yield before each member of a list or an object, for the caller to read it."""
        self._consume_token(opening)
        if self._peek_token() != closing:
            yield
        while self._peek_token() != closing:
            self._consume_token(",")
            yield
        self._consume_token(closing)

    def _read_value(self, key: object = None) -> Any:
        """Decode the next value from the buffer. Stream a longer one member by member, and compact its members."""
        opening = self._peek_token()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._offset)
            except json.JSONDecodeError as error:
                is_streamed = opening == "{" or (opening == "[" and self._is_streamed_list(key))
                if is_streamed and len(self._text) - self._offset > CHUNK_LENGTH:
                    return self._stream_list(key) if opening == "[" else self._stream_object()
                if _is_syntax_error(error) or not self._read_more():
                    raise ValueError(error.msg) from None
            else:
                if end + MAX_NUMBER_LENGTH < len(self._text) or not self._read_more():
                    self._offset = end
                    return value

    def _is_streamed_list(self, key: object) -> bool:
        """A list of scalars is never streamed, since that is far slower than decoding it at once."""
        first_token = TOKEN.search(self._text, self._offset + 1)
        return key in STREAMED_KEYS and first_token is not None and first_token[0] in "[{"

    def _stream_object(self) -> dict[str, Any]:
        members = {}
        for _ in self._iter_members("{", "}"):
            key = self._read_value()
            self._consume_token(":")
            members[key] = _compact_value(self._read_value(key), key)
        return members

    def _stream_list(self, key: object) -> list[Any] | np.ndarray:
        members = []
        runs = []
        vertex_count = 0
        for _ in self._iter_members("[", "]"):
            self._peek_token()
            if key == COORDINATES_KEY and (run := POSITIONS.match(self._text, self._offset)):
                runs.append(np.array(json.loads(f"[{run[0]}]"), float))
                self._offset = run.end()
                vertex_count += len(runs[-1])
                if vertex_count > MAX_VERTEX_COUNT:
                    raise ValueTooLongError(f"a polygon over the limit of {MAX_VERTEX_COUNT:,} vertices")
                continue
            member = self._read_value(key)
            if key == COORDINATES_KEY and _is_position(member):
                runs.append(np.array([member], float))  # it straddled the end of the buffer
            else:
                members.append(_compact_value(member, key))
        if runs and members:
            raise ValueError("a list of coordinates holds values that are not points")
        return np.concatenate(runs) if runs else members

    def _peek_token(self) -> str:
        while not (token := TOKEN.search(self._text, self._offset)):
            if not self._read_more():
                return ""
        self._offset = token.start()
        return token[0]

    def _consume_token(self, expected: str) -> None:
        actual = self._peek_token()
        if actual != expected:
            raise ValueError(f"expected {expected or 'the end'}, but found {actual or 'the end'}")
        self._offset += len(expected)

    def _read_more(self) -> bool:
        """Double the buffered text, so that a large value is decoded only a few times. Return False at the end."""
        length = len(self._text) - self._offset
        if length > MAX_VALUE_LENGTH:
            raise ValueTooLongError(f"a value or a run of whitespace over the limit of {MAX_VALUE_LENGTH:,} characters")
        if chunk := self._read(max(CHUNK_LENGTH, min(length, MAX_VALUE_LENGTH + 1 - length))):
            self._text = self._text[self._offset :] + chunk
            self._offset = 0
        return bool(chunk)


def _is_syntax_error(error: json.JSONDecodeError) -> bool:
    """Return whether `error` is a syntax error, and not caused by the end of the buffer."""
    return error.pos + MAX_NUMBER_LENGTH < len(error.doc) and not error.msg.startswith("Unterminated string")


def _is_position(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def _compact_value(value: Any, key: object) -> Any:
    """Turn lists of points into arrays, and drop the measurements."""
    if isinstance(value, dict):
        return {name: _compact_value(member, name) for name, member in value.items() if name != MEASUREMENTS_KEY}
    if not isinstance(value, list):
        return value
    if key == COORDINATES_KEY and value and _is_position(value[0]):
        return np.array(value, float)
    return [_compact_value(member, key) for member in value]
