"""Writers of small CZI, ND2 and LIF files, in the layouts that their readers expect.

Each scene is an array of shape `[Z, C, H, W, samples]`.
"""

import struct
import zlib

import numpy as np


def make_scene(pixels):
    """Return a scene from `[H, W]` grey or `[H, W, 3]` RGB `pixels`."""
    return np.atleast_3d(pixels)[None, None]


def write_czi(path, scenes, mpp=0.5, names=("",), bits=None, fields=None, has_pyramid=False, is_fluorescence=False):
    """Write a Zeiss CZI file.

    `fields` has the (top, left, height, width) of each field of a mosaic. `has_pyramid` adds a half-size level.
    """

    def pack_segment(name, content):
        return struct.pack("<16sqq", name, len(content), len(content)) + content

    body = bytearray()
    entries = []
    body_offset = 32 + 512
    for scene_index, scene in enumerate(scenes):
        full_box = (0, 0, *scene.shape[2:4])
        subblocks = [(box, 1) for box in fields or [full_box]]
        if has_pyramid:
            subblocks.append((full_box, 2))
        is_colour = scene.shape[4] == 3
        pixel_type = scene.itemsize - 1 + (3 if is_colour else 0)
        for depth, channel, subblock_index in np.ndindex(*scene.shape[:2], len(subblocks)):
            (top, left, height, width), step = subblocks[subblock_index]
            pixels = scene[depth, channel, top : top + height : step, left : left + width : step, ::-1]
            indices = {b"Z": depth, b"C": channel, b"S": scene_index, b"M": subblock_index}
            axes = [
                (b"X", left + 10_000 * scene_index - 7, width, pixels.shape[1]),
                (b"Y", top + 5, height, len(pixels)),
                *((name, index, 1, 1) for name, index in indices.items()),
            ]
            entry = struct.pack("<2siqiiB5xi", b"DV", pixel_type, body_offset + len(body), 0, 0, step - 1, len(axes))
            for name, start, size, stored_size in axes:
                entry += struct.pack("<4siifi", name, start, size, 0, stored_size)
            entries.append(entry)
            header = (struct.pack("<iiq", 0, 0, pixels.nbytes) + entry).ljust(256, b"\0")
            body += pack_segment(b"ZISRAWSUBBLOCK", header + pixels.tobytes())
    method = "<ContrastMethod>Fluorescence</ContrastMethod>" if is_fluorescence else ""
    channels = "".join(
        f'<Channel Id="Channel:{index}" Name="{name}">{method}</Channel>' for index, name in enumerate(names)
    )
    distances = "".join(f'<Distance Id="{axis}"><Value>{mpp / 1e6}</Value></Distance>' for axis in "XY")
    xml = (
        f"<ImageDocument><Metadata><Information><Image><ComponentBitCount>{bits or 8 * scenes[0].itemsize}"
        f"</ComponentBitCount><Dimensions><Channels>{channels}</Channels></Dimensions></Image></Information>"
        f"<Scaling><Items>{distances}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    metadata = pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    directory = pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    metadata_offset = body_offset + len(body)
    directory_offset = metadata_offset + len(metadata)
    header = struct.pack("<iiii32xiqqiq", 1, 0, 0, 0, 0, directory_offset, metadata_offset, 0, 0).ljust(512, b"\0")
    path.write_bytes(pack_segment(b"ZISRAWFILE", header) + body + metadata + directory)
    return path


def _pack_variant(name, value):
    type_code = {bool: 1, int: 3, float: 6, str: 8, dict: 11}[type(value)]
    header = bytes([type_code, len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if isinstance(value, dict):
        items = b"".join(_pack_variant(*item) for item in value.items())
        return header + struct.pack("<IQ", len(value), len(header) + 12 + len(items)) + items + bytes(8 * len(value))
    if isinstance(value, str):
        return header + f"{value}\0".encode("utf-16-le")
    return header + struct.pack({1: "?", 3: "<I", 6: "<d"}[type_code], value)


def write_nd2(path, scenes, mpp=0.5, names=("",), bits=None, is_compressed=False):
    depth_count, channel_count, height, width, sample_count = scenes[0].shape
    attributes = {"uiWidth": width, "uiHeight": height, "uiComp": channel_count * sample_count}
    attributes |= {"uiWidthBytes": width * channel_count * sample_count * scenes[0].itemsize}
    attributes |= {"uiBpcInMemory": 8 * scenes[0].itemsize, "uiBpcSignificant": bits or 8 * scenes[0].itemsize}
    attributes |= {"uiSequenceCount": depth_count * len(scenes), "eCompression": 0 if is_compressed else 2}
    planes = {
        f"a{index}": {
            "sDescription": name,
            "uiCompCount": sample_count,
            "uiModalityMask": 2 if sample_count == 3 else 1,
            "pFluorescentProbe": {"m_sName": name},
        }
        for index, name in enumerate(names)
    }
    image_metadata = {
        "bCalibrated": True,
        "dCalibration": mpp,
        "sPicturePlanes": {"uiCount": channel_count, "sPlaneNew": planes},
    }
    points = {f"i{index}": {"dPosX": float(index)} for index in range(len(scenes))}
    z_loop = {"eType": 4, "uLoopPars": {"uiCount": depth_count, "dZStep": 1.0}}
    position_loop = {"eType": 2, "uLoopPars": {"Points": points}, "ppNextLevelEx": {"i0": z_loop}}
    chunks = {
        b"ImageAttributesLV!": _pack_variant("SLxImageAttributes", attributes),
        b"ImageMetadataSeqLV|0!": _pack_variant("SLxPictureMetadata", image_metadata),
        b"ImageMetadataLV!": _pack_variant("SLxExperiment", position_loop),
    }
    for frame_index, frame in enumerate(np.concatenate(scenes)):
        frame_bytes = np.moveaxis(frame[..., ::-1], 0, 2).tobytes()
        if is_compressed:
            frame_bytes = zlib.compress(frame_bytes)
        chunks[b"ImageDataSeq|%d!" % frame_index] = bytes(8) + frame_bytes

    def pack_chunk(name, content):
        return struct.pack("<IIQ", 0x0ABECEDA, len(name), len(content)) + name + content

    body = bytearray(pack_chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0")))
    chunk_map = b""
    for name, content in chunks.items():
        chunk_map += name + struct.pack("<QQ", len(body), len(content))
        body += pack_chunk(name.ljust(4072, b"\0"), content)
    trailer = b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(body))
    path.write_bytes(body + pack_chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", chunk_map + trailer))
    return path


def write_lif(path, scenes, mpp=0.5, names=("",), bits=None, fields=None):
    """Write a Leica LIF file. `fields` has the (top, left, height, width) of each field of a tile scan."""
    elements = ""
    blocks = b""
    for scene_index, scene in enumerate(scenes):
        boxes = fields or [(0, 0, *scene.shape[2:4])]
        crops = [scene[:, :, y : y + height, x : x + width, ::-1] for y, x, height, width in boxes]
        field_data = np.array(crops).copy()
        channel_layouts = [(tag, index * scene.itemsize, "") for index, tag in enumerate((3, 2, 1))]
        if scene.shape[4] == 1:
            channel_layouts = [(0, index * field_data.strides[2], name) for index, name in enumerate(names)]
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="{tag}" Resolution="{bits or 8 * scene.itemsize}" Min="0" '
            f'NameOfMeasuredQuantity="" Max="1" Unit="" LUTName="Gray" IsLUTInverted="0" BytesInc="{offset}" '
            'BitInc="0">'
            f"<ChannelProperty><Key>DyeName</Key><Value>{name}</Value></ChannelProperty></ChannelDescription>"
            for tag, offset, name in channel_layouts
        )
        axes = "".join(
            f'<DimensionDescription DimID="{code}" NumberOfElements="{field_data.shape[axis]}" Origin="0" Unit="m" '
            f'Length="{(field_data.shape[axis] - 1) * mpp / 1e6}" BytesInc="{field_data.strides[axis]}" BitInc="0"/>'
            for code, axis in ((1, 4), (2, 3), (3, 1), (10, 0))
            if field_data.shape[axis] > 1
        )
        tiles = "".join(f'<Tile PosY="{0.03 + y * mpp / 1e6}" PosX="{0.05 + x * mpp / 1e6}"/>' for y, x, *_ in boxes)
        name = f"MemBlock_{scene_index}"
        elements += (
            f'<Element Name="Series{scene_index}"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
            f"<Dimensions>{axes}</Dimensions></ImageDescription>"
            f'<Attachment Name="TileScanInfo">{tiles}</Attachment></Image></Data>'
            f'<Memory Size="{field_data.nbytes}" MemoryBlockID="{name}"/></Element>'
        )
        blocks += struct.pack("<IIBQBI", 0x70, 14 + 2 * len(name), 0x2A, field_data.nbytes, 0x2A, len(name))
        blocks += name.encode("utf-16-le") + field_data.tobytes()
    project = f'<Element Name="project"><Children>{elements}</Children></Element>'
    xml = f'<LMSDataContainerHeader Version="2">{project}</LMSDataContainerHeader>'
    path.write_bytes(struct.pack("<IIBI", 0x70, 5 + 2 * len(xml), 0x2A, len(xml)) + xml.encode("utf-16-le") + blocks)
    return path
