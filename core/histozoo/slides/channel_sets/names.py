"""Grouping of file names that differ only in a channel's name or number. This module opens no files."""

import re
from collections.abc import Iterable
from enum import IntEnum
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

NUCLEAR_DYES = r"dapi|hoechst(?:[-_ ]?33\d{3})?|h33\d{3}|draq[57]|to-?pro-?3?|sytox"
WAVELENGTHS = "350|358|365|385|395|405|440|445|470|475|488|514|532|543|546|550|555|561|568|594|633|635|640|647|680|750"
FLUOROPHORES = (
    r"fitc|tritc|e?[bcgry]fp|m?cherry|(?:td-?)?tomato|dsred|rhodamine?|(?:texas|tx)[-_ ]?red|cy[-_ ]?[2-7](?:\.5)?"
    r"|(?:alexa(?:[-_ ]?fluor)?|af|atto|opal|dylight|cf)[-_ ]?\d{3}|(?:far[-_ ]?)?red|green|blue|magenta|cyan|yellow"
    f"|a?(?:{WAVELENGTHS})(?:nm)?"
)
MARKERS = (
    r"neun|gfap|iba-?1|c-?fos|olig-?2|map-?2|tuj-?1|dcx|mbp|th|pv|chat|sox-?\d+|ki-?67|[eb]r?du|tunel|cd\d+[a-z]?"
    r"|pan-?ck|pd-?l?1|foxp3|(?:a-?)?sma|(?:f-?)?actin|phalloidin|tubulin|laminin|vimentin|wga|(?:e-?)cad(?:herin)?"
)
TRANSMITTED_LIGHT = "dic|bf|brightfield|phase|trans"
DYE = (
    rf"(?:(?:{NUCLEAR_DYES}|{MARKERS})(?:[-_ ]?(?:{FLUOROPHORES}))?|{FLUOROPHORES}|{TRANSMITTED_LIGHT})"
    r"(?:(?: \d)? ?\(\d{3}\) ?)?"  # Hamamatsu's filter sets, such as "DAPI 2 (387) "
)
COMPOSITE_WORDS = "merged?|composite|overlay|rgb"
# Words that take the position of a channel's name in files that are not channels.
NON_CHANNEL_WORDS = (
    f"{COMPOSITE_WORDS}|masks?|labels?|seg|outlines?|cells|nuclei|rois?|macro|overview|thumb(?:nail)?|preview|map|stack|max"
    "|flows|prob(?:abilities)?|pred(?:iction)?s?"
    "|mip|avg|sum|raw|copy|crop(?:ped)?|zoom|left|right|top|bottom|control|ctrl|treated|sham|wt|ko|he|dab|ihc|nissl"
)
WORD_START = r"(?<![^\W_])"
WORD_END = r"(?![^\W_])"
CHANNEL_NUMBER = r"(?P<axis>channel|ch|c|w)[-_ ]?(?P<number>\d{1,3})"
WORD_PATTERNS = [
    re.compile(rf"{WORD_START}(?P<token>(?P<name>[^\W_]+))"),
    re.compile(r"_(?P<token>(?P<name>[^\W_]+(?:-[^\W_]+)+))(?=[_.]|$)"),  # markers such as p-Tau
]
# Every token that matches any of these is tried. If two patterns match the same text, the later one takes precedence.
TOKEN_PATTERNS = WORD_PATTERNS + [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{WORD_START}(?P<token>(?P<name>{DYE})){WORD_END}",
        # Olympus's C001Z001 and Opera's ch1sk1
        rf"{WORD_START}(?P<token>{CHANNEL_NUMBER})(?:{WORD_END}|(?=(?:[tzx]|sk)\d))",
        rf"_(?:[bstzmh]\d+)+(?P<token>{CHANNEL_NUMBER})(?![0-9a-ln-su-w])",  # ZEN's _s1c1
        rf"{WORD_START}(?P<token>{CHANNEL_NUMBER}[-_ ](?P<name>{DYE}|[^\W_]+)){WORD_END}",
        rf"{WORD_START}(?P<token>(?P<name>{DYE}|[^\W_]+)[-_ ]{CHANNEL_NUMBER}){WORD_END}",
        r"_(?P<token>(?P<axis>w)(?P<number>\d)(?!\d{1,2}\b)(?P<name>[^_.]+))",  # MetaMorph's w1DAPI
    )
]
DYE_PATTERN = re.compile(DYE, re.IGNORECASE)
NUCLEAR_PATTERN = re.compile(NUCLEAR_DYES, re.IGNORECASE)
NON_CHANNEL_PATTERN = re.compile(NON_CHANNEL_WORDS, re.IGNORECASE)
CHANNEL_TOKEN = re.compile(rf"{WORD_START}(?:{DYE}|ch\d+){WORD_END}", re.IGNORECASE)
CHANNEL_HINT = re.compile(rf"{WORD_START}(?:{DYE}{WORD_END}|(?:[bstzmh]\d+)*{CHANNEL_NUMBER})", re.IGNORECASE)
GUID = re.compile(r"[0-9A-F]{8}(?:-[0-9A-F]{4}){3}-[0-9A-F]{12}$", re.IGNORECASE)  # which ImageXpress appends
MAX_CHANNEL_COUNT = 100
MAX_AMBIGUOUS_NUMBER_COUNT = 6  # a longer run of c1, c2 and so on is a row of wells


class Evidence(IntEnum):
    """How strongly the names indicate channels. A file that fits several groups joins the one with most evidence."""

    AMBIGUOUS_NUMBERS = 1
    """c1 and c2, which may be wells."""
    MARKERS = 2
    """NeuN and GFAP, which may be brightfield stains of adjacent sections."""
    NUCLEAR_DYE = 3
    CHANNEL_NUMBERS = 4


class ChannelToken(NamedTuple):
    path: Path
    prefix: str
    text: str
    suffix: str
    """The text after the token, including the extension."""
    name: str
    """The name of the dye or marker, or an empty string."""
    axis: str
    """The letters before `number`, in lower case, or an empty string."""
    number: int


def find_token_groups(paths: Iterable[Path]) -> list[list[ChannelToken]]:
    """Group the files of one directory by the text around a token. The groups may overlap."""
    has_hint = {path: bool(CHANNEL_HINT.search(path.stem)) for path in paths}
    tokens = [
        _make_token(path, match)
        for path in filter(has_hint.get, has_hint)
        for pattern in TOKEN_PATTERNS
        for match in pattern.finditer(path.stem)
    ]
    # A group needs a dye or a number. This skips most of the work in a directory of many tiles.
    groups: dict[tuple[str, str], dict[Path, ChannelToken]] = {
        (token.prefix, token.suffix): {} for token in tokens if token.axis or DYE_PATTERN.fullmatch(token.text)
    }
    if groups:
        for path in filterfalse(has_hint.get, has_hint):
            name = path.name
            stem = path.stem
            for match in (match for pattern in WORD_PATTERNS for match in pattern.finditer(stem)):
                if (name[: match.start("token")], name[match.end("token") :]) in groups:
                    tokens.append(_make_token(path, match))
    for token in tokens:
        if (group := groups.get((token.prefix, token.suffix))) is not None:
            group[token.path] = token
    return [sorted(group.values(), key=_get_sort_key) for group in groups.values() if len(group) > 1]


def _make_token(path: Path, match: re.Match[str]) -> ChannelToken:
    fields = match.groupdict()
    start, end = match.span("token")
    name = GUID.sub("", fields.get("name", "")).strip()
    axis = fields.get("axis", "").lower()
    return ChannelToken(
        path, path.name[:start], match["token"], path.name[end:], name, axis, int(fields.get("number", 0))
    )


def _get_sort_key(token: ChannelToken) -> tuple[int, bool, str]:
    return token.number, not NUCLEAR_PATTERN.search(token.name), token.text.casefold()


def get_channel_name(prefix: str, text: str) -> str:
    """Return the channel name in the token `text`, such as DAPI in w1DAPI, or else `text` itself."""
    for pattern in reversed(TOKEN_PATTERNS):
        for match in pattern.finditer(prefix + text):
            if match.span("token") == (len(prefix), len(prefix + text)):
                return _make_token(Path(), match).name or GUID.sub("", text)
    return text.strip()


def select_channels(group: list[ChannelToken]) -> tuple[Evidence, list[ChannelToken]] | None:
    """Return the evidence and the tokens of `group` that are channels of one image, or None if fewer than two are."""
    tokens = [token for token in group if not any(map(NON_CHANNEL_PATTERN.fullmatch, token.name.split("-")))]
    if len(tokens) < 2:
        return None
    return _select_numbered_tokens(tokens) or _select_named_tokens(tokens)


def _select_numbered_tokens(tokens: list[ChannelToken]) -> tuple[Evidence, list[ChannelToken]] | None:
    numbered_tokens = [token for token in tokens if token.axis]
    numbers = [token.number for token in numbered_tokens]
    names = [token.name.casefold() for token in numbered_tokens if token.name]
    if (
        not 2 <= len(numbered_tokens) <= MAX_CHANNEL_COUNT
        or len({token.axis for token in numbered_tokens}) > 1
        or _has_duplicates(numbers)
    ):
        return None
    first_token = numbered_tokens[0]
    if names:
        is_metamorph = first_token.axis == "w" and first_token.text[2:3].isalnum()
        has_dye = is_metamorph or any(map(DYE_PATTERN.fullmatch, names))
        return (Evidence.CHANNEL_NUMBERS, numbered_tokens) if has_dye and not _has_duplicates(names) else None
    if first_token.axis.startswith("ch"):
        return Evidence.CHANNEL_NUMBERS, numbered_tokens
    if first_token.text.startswith("C") and first_token.suffix.startswith("-"):  # Fiji's Split Channels
        is_plausible = True
    else:
        is_consecutive = first_token.number <= 1 and numbers[-1] - first_token.number == len(numbers) - 1
        is_well = re.search(r"(plate|well)\d*.$", first_token.prefix, re.IGNORECASE)
        # Without MetaMorph's well, site or GUID, w1 is as likely a week.
        has_site = re.search(rf"{WORD_START}([A-P]\d\d|s\d+){WORD_END}", first_token.prefix + first_token.suffix)
        has_context = first_token.axis == "c" or has_site or GUID.search(first_token.text)
        is_candidate = bool(first_token.prefix and is_consecutive and has_context)
        is_plausible = is_candidate and not (is_well or _has_channel(first_token))
    # Next to b1 or T1, c1 is a well or an animal.
    has_siblings = any(re.fullmatch(r"[a-z]\d+", token.text, re.IGNORECASE) for token in tokens if not token.axis)
    if is_plausible and not has_siblings and len(numbered_tokens) <= MAX_AMBIGUOUS_NUMBER_COUNT:
        return Evidence.AMBIGUOUS_NUMBERS, numbered_tokens
    return None


def _select_named_tokens(tokens: list[ChannelToken]) -> tuple[Evidence, list[ChannelToken]] | None:
    tokens = [token for token in tokens if not token.axis]
    dyes = [token for token in tokens if DYE_PATTERN.fullmatch(token.text)]
    if not dyes or len(tokens) > MAX_CHANNEL_COUNT:
        return None
    hyphenated_tokens = [token for token in tokens if "-" in token.text and token not in dyes]
    if any(NUCLEAR_PATTERN.search(token.text) for token in hyphenated_tokens):  # DAPI-2 and NeuN-2 are another image
        tokens = [token for token in tokens if token not in hyphenated_tokens]
    nuclear_matches = (NUCLEAR_PATTERN.search(token.text) for token in tokens)
    nuclear_names = [match[0].casefold() for match in nuclear_matches if match]
    if _has_duplicates(nuclear_names) or _has_duplicates([token.text.casefold() for token in tokens]):
        return None
    if any(NUCLEAR_PATTERN.match(token.text) for token in dyes):
        # Any word can name a marker, except at the start, where the name of an image usually is.
        words = [token for token in tokens if token.prefix and token.text[0].isalpha() and len(token.text) > 1]
        channels = [token for token in tokens if token in dyes or token in words]
        return (Evidence.NUCLEAR_DYE, channels) if len(channels) > 1 else None
    return (Evidence.MARKERS, dyes) if len(dyes) == len(tokens) > 1 and not _has_channel(dyes[0]) else None


def _has_channel(token: ChannelToken) -> bool:
    """Return whether the rest of the name has exactly one channel, as plate_c1_DAPI. Several describe the staining."""
    return len(CHANNEL_TOKEN.findall(f"{token.prefix} {token.suffix}")) == 1


def _has_duplicates(values: list[str] | list[int]) -> bool:
    return len(set(values)) < len(values)
