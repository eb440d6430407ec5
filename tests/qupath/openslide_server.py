"""Serve the OpenSlide stub from the real library: one JSON request per input line, one response per output line."""

import base64
import json
import sys
from functools import cache

import numpy as np
import openslide

open_cached_slide = cache(openslide.OpenSlide)


def handle_request(request_type, path, *arguments):
    if request_type == "vendor":
        return openslide.OpenSlide.detect_format(path) or ""
    slide = open_cached_slide(path)
    if request_type == "properties":
        return json.dumps(dict(slide.properties))
    if request_type == "profile":
        return base64.b64encode(slide.color_profile.tobytes() if slide.color_profile else b"").decode()
    x, y, level, *size = arguments
    premultiplied = np.asarray(slide.read_region((x, y), level, size).convert("RGBa"))
    return base64.b64encode(np.roll(premultiplied, 1, axis=2).tobytes()).decode()


for line in sys.stdin:
    try:
        print(handle_request(*json.loads(line)), flush=True)
    except openslide.OpenSlideError as error:
        open_cached_slide.cache_clear()  # a handle stays in its error state
        print(f"!{error}", flush=True)
