"""The image directory of a study of one image. It is in the user's data directory, and links to the image's files."""

import hashlib
import os
import shutil
from pathlib import Path

import numpy as np
import tifffile

from histozoo.annotations.formats.registry import EXTENSIONS
from histozoo.annotations.matching import AnnotationIndex
from histozoo.annotations.study_paths import get_user_study_root
from histozoo.slides.discovery import scenes_in, strip_extensions
from histozoo.slides.opening import read_slide_metadata
from histozoo.slides.scenes import get_main_file
from histozoo.utils.files import write_atomically


def link_image(image: Path) -> Path:
    """Return a directory with links to `image`, to the other files of its format, and to its annotation files."""
    image = image.absolute()
    scenes = scenes_in(image)
    main_file = get_main_file(image)
    index = AnnotationIndex(scenes)
    paths = {main_file, *read_slide_metadata(scenes[0]).related_paths}
    paths.update(
        path for path in main_file.parent.iterdir() if path.name.lower().endswith(EXTENSIONS) and index.match_name(path)
    )
    directory = _get_image_directory(strip_extensions(main_file.name), os.fsencode(main_file))
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        link = directory / path.name
        if not link.is_symlink():
            try:
                link.symlink_to(path, path.is_dir())
            except OSError:  # Windows permits symbolic links only in developer mode
                _copy_path(path, link)
    return directory


def save_array(pixels: np.ndarray) -> Path:
    """Return a directory with `pixels` as a TIFF file. Equal arrays get the same directory, and so the same study."""
    path = _get_image_directory("image", repr(pixels.shape).encode() + pixels.tobytes()) / "image.tif"
    if not path.exists():
        with write_atomically(path) as temporary_path:
            tifffile.imwrite(temporary_path, pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack")
    return path.parent


def _get_image_directory(name: str, identity: bytes) -> Path:
    return get_user_study_root() / "images" / hashlib.sha256(identity).hexdigest()[:12] / name


def _copy_path(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    elif not target.exists() or target.stat().st_mtime != source.stat().st_mtime:
        shutil.copy2(source, target)
