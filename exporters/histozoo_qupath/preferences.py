"""Reading the user directory from QuPath's preferences, which Java stores differently on each platform."""

import base64
import plistlib
import re
import string
import sys
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers.expat import ExpatError

QUPATH_VERSIONS = ("0.7", "0.6")
PREFERENCE_NODE = "io.github.qupath"
USER_DIRECTORY_KEY = "userPath"
# Java's alternative Base64 alphabet has no upper-case letters, for case-insensitive file systems.
ALTERNATIVE_BASE64 = str.maketrans(string.ascii_uppercase + "/", "!\"#$%&'(),-.:;<>@[]^`_{|}~?")


def find_user_directories() -> list[Path]:
    """Return the user directory of each of `QUPATH_VERSIONS` that has one. QuPath ignores one that does not exist."""
    directories = []
    for version in QUPATH_VERSIONS:
        with suppress(OSError, KeyError, ValueError, ElementTree.ParseError, ExpatError):
            if (value := _read_preference(version)).strip() and Path(value).is_dir():
                directories.append(Path(value))
    return list(dict.fromkeys(directories))


def get_default_user_directory() -> Path:
    """Return the directory that QuPath proposes when it first needs one."""
    return Path.home() / "QuPath" / f"v{QUPATH_VERSIONS[0]}"


def _read_preference(version: str) -> str:
    if sys.platform == "win32":
        import winreg

        key_path = rf"Software\JavaSoft\Prefs\{PREFERENCE_NODE}\{version}"
        with winreg.OpenKey(winreg.HKEY_CURRENT_USER, key_path) as key:
            return decode_registry_value(winreg.QueryValueEx(key, re.sub("(?=[A-Z])", "/", USER_DIRECTORY_KEY))[0])
    if sys.platform == "darwin":
        nodes = plistlib.loads((Path.home() / "Library/Preferences/com.apple.java.util.prefs.plist").read_bytes())
        return str(nodes["/"][f"{PREFERENCE_NODE}/"][f"{version}/"][USER_DIRECTORY_KEY])
    node_directory = Path.home().joinpath(".java/.userPrefs", *map(_encode_node_name, (PREFERENCE_NODE, version)))
    entries = ElementTree.parse(node_directory / "prefs.xml").iter("entry")
    return {entry.get("key"): entry.get("value", "") for entry in entries}[USER_DIRECTORY_KEY]


def decode_registry_value(value: str) -> str:
    r"""Undo Java's escapes: /A is A, // is \, \ is /, and /u00e4 is a UTF-16 code unit."""

    def decode_escape(match: re.Match[str]) -> str:
        return chr(int(match[1], 16)) if match[1] else {"//": "\\", "\\": "/"}.get(match[0], match[0][1:])

    code_units = re.sub(r"/u([0-9a-f]{4})|/[A-Z/]|\\", decode_escape, value)
    return code_units.encode("utf-16", "surrogatepass").decode("utf-16")


def _encode_node_name(name: str) -> str:
    """Return the directory name that Java gives to a node whose `name` contains a dot."""
    return "_" + base64.b64encode(name.encode("utf-16-be")).decode().translate(ALTERNATIVE_BASE64)
