"""Opening zip archives and gzip files, and checking their size before they are unpacked into memory."""

import gzip
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from histozoo.annotations import annotation_file
from histozoo.annotations.annotation_file import AnnotationFile, FormatMismatchError, UnsupportedFormatError
from histozoo.slides.discovery import is_hidden

GZIP_SIGNATURE = b"\x1f\x8b"
ZIP_SIGNATURE = b"PK"
ZIP_ENCRYPTED_FLAG = 1
MAX_DEFLATE_RATIO = 1032
TRAILER_SIZE_BYTES = 4
BLOCK_BYTES = 2**18
JSON_EXTENSIONS = (".geojson", ".json")


def list_entries(archive: zipfile.ZipFile, extensions: tuple[str, ...]) -> list[zipfile.ZipInfo]:
    """List the entries with one of `extensions`, without hidden files."""
    return [
        entry
        for entry in archive.infolist()
        if entry.filename.lower().endswith(extensions) and not any(map(is_hidden, PurePosixPath(entry.filename).parts))
    ]


def open_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    if not entry.flag_bits & ZIP_ENCRYPTED_FLAG:
        with suppress(NotImplementedError):  # such as Deflate64, which Windows uses for large files
            return archive.open(entry)
    raise UnsupportedFormatError(
        f"{archive.filename} has a password, or a compression method that histozoo cannot unpack. Unpack it first."
    )


def is_zipped_json(path: Path) -> bool:
    with suppress(OSError, ValueError, RuntimeError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return bool(list_entries(archive, JSON_EXTENSIONS))
    return False


@contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open an uncompressed file, a gzip file, or the only JSON entry of a zip archive, by the file's signature."""
    signature = _read_signature(path)
    if signature == ZIP_SIGNATURE:
        with zipfile.ZipFile(path) as archive, open_entry(archive, _find_json_entry(archive)) as content:
            yield content
    else:
        with gzip.open(path) if signature == GZIP_SIGNATURE else path.open("rb") as content:
            yield content


def check_unpacked_size(file: AnnotationFile) -> None:
    """Refuse a file whose content, as `open_unpacked` gives it, is over the size limit."""
    signature = _read_signature(file.path)
    size = file.path.stat().st_size
    if signature == ZIP_SIGNATURE:
        with zipfile.ZipFile(file.path) as archive:
            size = _find_json_entry(archive).file_size  # zipfile never returns more than the stated size
    file.check_size(size)
    if signature == GZIP_SIGNATURE and size * MAX_DEFLATE_RATIO > annotation_file.MAX_FILE_BYTES:
        _check_gzip_size(file)


def _check_gzip_size(file: AnnotationFile) -> None:
    """Decompress and discard blocks until the end of `file`, or until it is known to exceed the size limit.

    The size in the trailer is modulo 4 GB and covers only the last member, so it is a lower bound. In a truncated
    file it is arbitrary, so it counts only as far as the compression ratio so far confirms it.
    """
    with file.path.open("rb") as compressed_file, gzip.open(compressed_file) as content:
        compressed_size = compressed_file.seek(-TRAILER_SIZE_BYTES, os.SEEK_END) + TRAILER_SIZE_BYTES
        trailer_size = int.from_bytes(compressed_file.read(), "little")
        compressed_file.seek(0)
        while content.read(BLOCK_BYTES):
            estimated_size = content.tell() * compressed_size // compressed_file.tell()
            file.check_size(max(content.tell(), min(trailer_size, estimated_size)))


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as content:
        return content.read(2)


def _find_json_entry(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    entries = list_entries(archive, JSON_EXTENSIONS)
    if not entries:
        raise FormatMismatchError
    if len(entries) > 1:
        raise UnsupportedFormatError(
            f"{archive.filename} holds {len(entries)} JSON files, and histozoo reads an archive of one. "
            "Unpack it, and give the directory."
        )
    return entries[0]
