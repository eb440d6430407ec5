"""Decoding text whose encoding is not declared."""


def decode_text(content: bytes) -> str:
    """Decode `content` in the encoding that chardet detects, or as UTF-8 if it detects none, as with NUL bytes."""
    import chardet

    encoding = chardet.detect(
        content,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=max(len(content), 1),
        prefer_superset=True,
        exclude_encodings=["cp949"],  # the unit microgram in Western text is also a syllable of extended Korean
    )["encoding"]
    return content.decode(encoding or "utf-8", "replace")
