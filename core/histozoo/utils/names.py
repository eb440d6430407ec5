"""Normalization and comparison of names that users type."""

import unicodedata
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from histozoo.utils.errors import HistozooError


def normalize_name(name: str) -> str:
    """Collapse whitespace and apply Unicode NFC, since macOS stores accents decomposed in file names."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def get_name_key(name: str) -> str:
    """Return a comparison key for `name` that ignores letter case, extra whitespace and the Unicode form of accents.

    Parameters
    ----------
    name : str
        A name as the user typed it.

    Returns
    -------
    str
        The key, which is equal for names that histozoo treats as the same.

    Examples
    --------
    >>> histozoo.get_name_key("Tumor ") == histozoo.get_name_key("tumor")
    True
    """
    return normalize_name(name).casefold()


def canonicalize_names(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to its canonical spelling: the first in sorted order of those with the same key."""
    canonical_names: dict[str, str] = {}
    return {
        name: canonical_names.setdefault(get_name_key(name), normalize_name(name))
        for name in sorted(set(names), key=normalize_name)
    }


def select_names(flag: str, patterns: str | Sequence[str] | None, available_names: Sequence[str]) -> list[str]:
    """Return the `available_names` that match `patterns`, in which `*` is a wildcard.

    A string is split at commas, unless it equals an available name. `flag` is for the error message.
    """
    names_by_key = {get_name_key(name): name for name in reversed(available_names)}
    if isinstance(patterns, str):
        patterns = [patterns] if get_name_key(patterns) in names_by_key else patterns.split(",")
    selected_names = []
    for pattern in filter(None, map(get_name_key, patterns or [])):
        if pattern in names_by_key:
            matches = [names_by_key[pattern]]
        else:
            matches = [name for name in available_names if fnmatchcase(get_name_key(name), pattern)]
        if not matches:
            raise HistozooError(f"There is no '{pattern}'. Set {flag} to one or more of: {', '.join(available_names)}.")
        selected_names += matches
    return list(dict.fromkeys(selected_names))
