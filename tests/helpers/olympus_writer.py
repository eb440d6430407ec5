"""Writer of small Olympus VSI files, each with its directory of ETS files."""

import struct

import imagecodecs
import numpy as np

TILE_SIZE = 64
SCAN = 0
OVERVIEW = 1
MACRO = 256
CODECS = {
    "raw": (0, lambda tile: tile.tobytes()),
    "raw_bgr": (0, lambda tile: tile[..., ::-1].tobytes()),
    "png": (8, imagecodecs.png_encode),
    "jpeg": (2, lambda tile: imagecodecs.jpeg8_encode(tile, 100, subsampling="444")),
    "jpeg2000": (3, lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k", reversible=True)),
}


def write_vsi(
    path, scenes, mpp=0.5, names=(), bits=None, codec="jpeg2000", scene_types=None, unscanned_tiles=(), third_axis=1
):
    """Write `scenes`, each of shape `[Z, C, H, W, samples]`, as a VSI file.

    `scene_types` has the (name, type code) of each scene, and `unscanned_tiles` the (row, column) of omitted tiles.
    """
    stacks = []
    for index, scene in enumerate(scenes):
        name, scene_type = scene_types[index] if scene_types else (f"20x_{index + 1:02}", SCAN)
        stacks.append(_make_stack_field(index + 1, scene, name, scene_type, mpp, names, bits, third_axis))
        stack_directory = path.with_name(f"_{path.stem}_") / f"stack{index + 1}"
        stack_directory.mkdir(parents=True)
        (stack_directory / "frame_t.ets").write_bytes(_pack_ets(scene, codec, unscanned_tiles))
    tags = _pack_volume([_make_group_field(2000, stacks)])
    # The tags lie between the TIFF header and the preview's pixels and image file directory.
    tags += bytes(len(tags) % 2)
    preview_offset = 8 + len(tags)
    entries = {256: 16, 257: 16, 258: 8, 259: 1, 262: 1, 273: preview_offset, 277: 1, 278: 16, 279: 256}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in entries.items())
    header = struct.pack("<2sHI", b"II", 42, preview_offset + 256)
    path.write_bytes(header + tags + bytes([200]) * 256 + struct.pack("<H", len(entries)) + directory + bytes(4))
    return path


def _pack_volume(fields):
    body = b""
    for number, (field_type, tag, index, data) in enumerate(fields, 1):
        index_bytes = b"" if index is None else struct.pack("<i", index)
        next_offset = 24 + len(body) + 16 + len(index_bytes) + len(data) if number < len(fields) else 0
        flags = 1 << 27 if index_bytes else 0
        body += struct.pack("<4I", field_type | flags, tag, next_offset, len(data)) + index_bytes + data
    return struct.pack("<2sHIqII", b"\x18\0", 21321, 1, 24, len(fields), 0) + body


def _make_group_field(tag, fields, index=None):
    return 1 << 28 | 1, tag, index, _pack_volume(fields)


def _make_integer_field(tag, value):
    return 5, tag, None, struct.pack("<i", value)


def _make_text_field(tag, value):
    return 8192, tag, None, f"{value}\0".encode("utf-16-le")


def _make_stack_field(number, scene, name, scene_type, mpp, names, bits, third_axis):
    depth_count, channel_count, height, width, _ = scene.shape
    external_file_fields = [_make_integer_field(20005, 1), (259, 2053, None, struct.pack("<4i", 0, 0, width, height))]
    properties = [_make_text_field(2030, name), _make_integer_field(2074, scene_type)]
    if mpp:
        properties.append((260, 2019, None, struct.pack("<2d", *np.broadcast_to(mpp, 2)[::-1])))
        properties.append(_make_text_field(2020, "10^-6m^1"))
    if bits:
        properties.append(
            _make_group_field(
                2043, [_make_group_field(0, [_make_group_field(120114, [_make_integer_field(100049, bits)])])]
            )
        )
    axes = []
    if depth_count > 1:
        axes.append([_make_group_field(2008, [_make_integer_field(2023, third_axis)])])
    if channel_count > 1 or names:
        name_fields = [_make_group_field(2008, [_make_text_field(2419, dye)], index) for index, dye in enumerate(names)]
        axes.append([_make_group_field(2008, [_make_integer_field(2023, 4)]), *name_fields])
    axis_fields = [_make_group_field(2007, axis, index) for index, axis in enumerate(axes)]
    external_file = _make_group_field(2002, [_make_group_field(2018, external_file_fields)])
    return _make_group_field(2001, [external_file, _make_group_field(2005, properties), *axis_fields], number)


def _pack_ets(scene, codec, unscanned_tiles):
    depth_count, channel_count, _, _, sample_count = scene.shape
    codec_id, encode = CODECS[codec]
    data_offset = 64 + 228
    data = b""
    index_entries = []
    for level in range(2):
        pixels = scene[:, :, :: 2**level, :: 2**level]
        row_count, column_count = (-(-size // TILE_SIZE) for size in pixels.shape[2:4])
        for depth, channel, row, column in np.ndindex(depth_count, channel_count, row_count, column_count):
            if level == 0 and (row, column) in unscanned_tiles:
                continue
            crop = pixels[depth, channel, row * TILE_SIZE :, column * TILE_SIZE :][:TILE_SIZE, :TILE_SIZE]
            tile = encode(
                np.pad(crop, [(0, TILE_SIZE - crop.shape[0]), (0, TILE_SIZE - crop.shape[1]), (0, 0)], "edge")
            )
            coordinates = [column, row]
            if depth_count > 1:
                coordinates.append(depth)
            if sample_count == 1:
                coordinates.append(channel)
            coordinates.append(level)
            index_entries.append(
                struct.pack(f"<4x{len(coordinates)}iqI4x", *coordinates, data_offset + len(data), len(tile))
            )
            data += tile
    header = struct.pack(
        "<4s3IQI4xQI20x", b"SIS", 64, 2, len(coordinates), 64, 228, data_offset + len(data), len(index_entries)
    )
    layout = 2 * scene.itemsize, sample_count, 4 if sample_count == 3 else 1, codec_id, 100, TILE_SIZE, TILE_SIZE, 1
    ets_header = struct.pack("<4s9I108x2I72x", b"ETS", 0, *layout, codec == "raw_bgr", 1)
    return header + ets_header + data + b"".join(index_entries)
