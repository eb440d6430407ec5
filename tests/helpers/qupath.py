"""Running Groovy scripts with QuPath's Groovy and OpenCV versions, against stubs of its classes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import histozoo
import numpy as np
import shapely
from PIL import Image

from helpers.compatibility import get_opencv_directory
from helpers.data import ROOT, require_path

DEPENDENCY_VERSIONS = {"0.6": ("4_0_28", "4.10.0.84"), "0.7": ("5_0_4", "4.11.0.86")}
TEST_DIRECTORY = ROOT / "tests/qupath"
CLASS_NAMES = ["-red $1", 'gr\u00fcn "\\', "blue '"]  # of the three channels


def build_box_ring(left, top, right, bottom):
    return shapely.get_coordinates(shapely.box(left, top, right, bottom)).tolist()


def build_annotation(ring, label=None):
    return {"kind": "annotation", "ring": ring, "label": label}


def build_image_entry(path, mpp, objects, **reader_options):
    entry = {"path": str(path), "mpp": mpp, "objects": objects, **reader_options}
    if "args" in reader_options:
        return entry
    # Java's decoder converts a JPEG's colours.
    with histozoo.open_slide(path, icc_profile="srgb" if path.suffix == ".jpg" else "ignored") as slide:
        entry["levels"] = [f"{path}-{level.size[0]}.png" for level in slide.levels]
        for level, file in zip(slide.levels, entry["levels"], strict=True):
            if not Path(file).exists():
                pixels = level.read(0, 0, *level.size)
                if path.name == "gaps.tif":
                    pixels[(pixels == 255).all(axis=2)] = 0
                Image.fromarray(pixels).save(file, compress_level=1)
    return entry


def run_jobs(qupath_version, jobs, directory):
    """Run `jobs` with run.groovy in one JVM, and return the result of each by its name."""
    groovy, opencv = DEPENDENCY_VERSIONS[qupath_version]
    groovy_home = require_path(
        Path(sys.prefix, "groovy", groovy, "libexec/groovy"), "Groovy (`make test` gets it with micromamba)"
    )
    require_path(Path(shutil.which("java") or "/usr/bin/java"), "Java")
    server = [
        "env",
        f"PYTHONPATH={get_opencv_directory(opencv)}",
        sys.executable,
        str(TEST_DIRECTORY / "opencv_server.py"),
    ]
    request = {"stubs": str(TEST_DIRECTORY / "stubs.txt"), "opencv": server, "jobs": jobs}
    request["openslide"] = [sys.executable, str(TEST_DIRECTORY / "openslide_server.py")]
    (directory / "jobs.json").write_text(json.dumps(request))
    environment = os.environ | {
        "GROOVY_HOME": str(groovy_home),
        "JAVA_OPTS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    environment["LC_ALL"] = "C.UTF-8"  # otherwise Java cannot open a non-ASCII path
    command = [groovy_home / "bin/groovy", TEST_DIRECTORY / "run.groovy", "jobs.json", "results.json"]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    return json.loads((directory / "results.json").read_text("utf-8"))


def make_block_image(seed):
    """Return 4 x 6 noisy blocks of 32 px, in each of which one random channel is the strongest."""
    generator = np.random.default_rng(seed)
    blocks = 60 + 120 * np.eye(3)[generator.integers(3, size=(4, 6))]
    return (blocks.repeat(32, 0).repeat(32, 1) + generator.integers(20, size=(128, 192, 3))).astype(np.uint8)


def make_reader_builder(*arguments, provider="bioformats.BioFormatsServerBuilder"):
    """Return the JSON of a `DefaultImageServerBuilder`."""
    return {"builderType": "uri", "providerClassName": f"qupath.lib.images.servers.{provider}", "args": arguments}
