"""A content hash that identifies a slide after it has been moved."""

import hashlib
from pathlib import Path

from histozoo.slides.scenes import split_scene_path
from histozoo.slides.slide import Slide
from histozoo.utils.memory_paths import MemoryPath

SAMPLED_BLOCK_COUNT = 512
BLOCK_BYTES = 2**16


def compute_fingerprint(slide: Slide) -> str:
    """Hash the sizes of the slide's files and evenly spaced blocks of them, about 32 MB in total."""
    if isinstance(slide.path, MemoryPath):
        return slide.path.digest
    main_file, scene_number = split_scene_path(slide.path)
    files = [file for part in (main_file, *slide.related_paths) for file in _list_files(part)]
    sampled_files = files[:: len(files) // SAMPLED_BLOCK_COUNT + 1]
    blocks_per_file = SAMPLED_BLOCK_COUNT // len(sampled_files)
    digest = hashlib.sha256(" ".join(str(path.stat().st_size) for path in files).encode())
    digest.update(f"#{scene_number}".encode() if scene_number else b"")
    for path in sampled_files:
        file_bytes = path.stat().st_size
        stride_bytes = max(file_bytes // blocks_per_file, BLOCK_BYTES)
        with path.open("rb") as file:
            for offset in [*range(0, file_bytes, stride_bytes), max(file_bytes - BLOCK_BYTES, 0)]:
                file.seek(offset)
                digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()


def _list_files(location: Path) -> list[Path]:
    """Return the files at or below `location`, without those that file browsers create."""
    if not location.is_dir():
        return [location]
    return sorted(
        path for path in location.rglob("*") if path.name not in (".DS_Store", "Thumbs.db") and path.is_file()
    )
