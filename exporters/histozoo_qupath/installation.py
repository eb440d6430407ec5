"""Installation of the menu scripts, which call this Python environment."""

import hashlib
import logging
import sys
from pathlib import Path

from histozoo import HistozooError

from histozoo_qupath.preferences import find_user_directories, get_default_user_directory
from histozoo_qupath.sources import join_sources

SOURCE_BY_SCRIPT = {"Run_a_model.groovy": "menu/run_model.groovy", "Train_a_model.groovy": "menu/train_model.groovy"}
SHARED_SOURCES = ["menu/HistozooSession.groovy", "menu/HistozooWindow.groovy"]

logger = logging.getLogger("histozoo.qupath")


def install_scripts(user_directory: Path | None) -> list[Path]:
    user_directories = [user_directory] if user_directory else find_user_directories()
    if not user_directories:
        user_directories = [get_default_user_directory()]
        logger.warning(
            "No user directory was found in QuPath's preferences. In QuPath, open Edit > Preferences, set "
            '"QuPath user directory" to %s, and restart it. If that is already set, give its value with --directory.',
            user_directories[0],
        )
    scripts = {
        directory / "scripts" / "histozoo" / name: _build_script(source_name)
        for directory in user_directories
        for name, source_name in SOURCE_BY_SCRIPT.items()
    }
    for path in scripts:
        if path.exists() and not _is_unmodified(path):
            raise HistozooError(
                f"{path} was edited, or was not written by histozoo. Rename or delete it, and run this again."
            )
    for path, content in scripts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return list(scripts)


def _build_script(source_name: str) -> bytes:
    # A URI percent-encodes every character that is special in a Groovy string.
    python_uri = Path(sys.executable).as_uri()
    body = join_sources([source_name, *SHARED_SOURCES]).replace(b"@PYTHON_URI@", python_uri.encode())
    return body + _format_checksum_line(body)


def _format_checksum_line(body: bytes) -> bytes:
    checksum = hashlib.sha256(body).hexdigest()[:16]
    return f"// `histozoo setup-qupath` replaces this file only if it has the checksum {checksum}.\n".encode()


def _is_unmodified(path: Path) -> bool:
    content = path.read_bytes()
    body = b"".join(content.splitlines(keepends=True)[:-1])
    return content == body + _format_checksum_line(body)
