"""Read and edit the metadata of a model file without running its graph."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from histozoo.model.card import METADATA_KEY, Card, parse_card, upgrade_card_fields
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import write_atomically

MAX_FILE_BYTES = 2**31 - 1  # the limit of the ONNX format
METADATA_FIELD_NUMBER = 14  # ModelProto.metadata_props
VARINT = 0  # the two protobuf wire types that ModelProto uses
LENGTH_DELIMITED = 2
DIGEST_KEY = "histozoo_digest"
DIGEST_LENGTH = 64


def read_onnx_file(path: Path) -> bytes:
    _check_model_path(path)
    return path.read_bytes()


def read_card(path: Path) -> Card:
    _check_model_path(path)
    with path.open("rb") as file:
        return read_card_from_file(file, path)


def read_card_from_file(file: BinaryIO, model_name: object) -> Card:
    """Read the card of an open model file, and seek past its graph, which may be large or on another machine."""
    text = None
    try:
        for field_number, end in _iter_protobuf_fields(file, file.seek(0, os.SEEK_END), start=0):
            if field_number == METADATA_FIELD_NUMBER:
                parts = {
                    number: file.read(part_end - file.tell())
                    for number, part_end in _iter_protobuf_fields(file, end, start=file.tell())
                }
                if parts.get(1) == METADATA_KEY.encode():
                    text = parts.get(2, b"").decode()
    except ValueError:
        raise HistozooError(
            f"{model_name} is not an ONNX model, or it is truncated. Check the path, or copy it again."
        ) from None
    return parse_card(text, model_name)


def _check_model_path(path: Path) -> None:
    if not path.is_file():
        cause = "is a directory" if path.is_dir() else "does not exist"
        raise HistozooError(
            f"The model {path} {cause}. Give the path of an .onnx file, or a name that `histozoo models` lists."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise HistozooError(f"{path} is not an ONNX model: it exceeds the format's limit of 2 GB.")


def _iter_protobuf_fields(file: BinaryIO, end: int, start: int) -> Iterator[tuple[int, int]]:
    """Yield the number and the end offset of each length-delimited field, with `file` at the start of its value."""
    while file.seek(start) < end:
        field_number, wire_type = divmod(_read_varint(file), 8)
        value = _read_varint(file)
        start = file.tell() + (value if wire_type == LENGTH_DELIMITED else 0)
        if wire_type not in (VARINT, LENGTH_DELIMITED) or not field_number or start > end:
            raise ValueError("not a ModelProto")
        if wire_type == LENGTH_DELIMITED:
            yield field_number, start


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def compute_model_digest(content: bytes) -> str:
    """Return the SHA-256 that identifies the model file `content` in results: that of the file as it was first saved.

    After `append_digest`, the file ends with the original digest and a checksum of all preceding bytes. Any other
    modification invalidates that checksum, and so gives the model a new digest.
    """
    checksum = hashlib.sha256(memoryview(content)[:-DIGEST_LENGTH])
    if checksum.hexdigest().encode() == content[-DIGEST_LENGTH:]:
        return content[-2 * DIGEST_LENGTH : -DIGEST_LENGTH].decode("ascii", "replace")
    checksum.update(content[-DIGEST_LENGTH:])
    return checksum.hexdigest()


def append_digest(content: bytes, digest: str) -> bytes:
    """Return the serialised model `content` with a trailer from which `compute_model_digest` reads `digest`."""
    import onnx

    # Concatenated protobuf messages are merged, so this entry is both metadata and the end of the file.
    trailer = onnx.ModelProto()
    trailer.metadata_props.add(key=DIGEST_KEY, value=digest + "0" * DIGEST_LENGTH)
    body = content + trailer.SerializeToString()[:-DIGEST_LENGTH]
    return body + hashlib.sha256(body).hexdigest().encode()


def edit_description(path: Path, fields: Mapping[str, object]) -> Card:
    """Replace `fields` of `ModelDescription` in the model file at `path`, keeping its graph and its digest."""
    import onnx

    content = read_onnx_file(path)
    model = onnx.load_model_from_string(content)
    metadata = {entry.key: entry.value for entry in model.metadata_props if entry.key != DIGEST_KEY}
    # Editing the JSON leaves an older card's other keys exactly as they are.
    metadata[METADATA_KEY] = json.dumps({**upgrade_card_fields(json.loads(metadata[METADATA_KEY])), **fields})
    card = parse_card(metadata[METADATA_KEY], path)
    onnx.helper.set_model_props(model, metadata)
    with write_atomically(path.resolve()) as temporary_path:
        temporary_path.write_bytes(append_digest(model.SerializeToString(), compute_model_digest(content)))
        shutil.copymode(path, temporary_path)
    return card
