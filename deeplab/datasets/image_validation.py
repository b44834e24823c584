"""Decides whether a record can hold an image's original bytes.

Pillow tolerates defects that TensorFlow rejects or decodes differently. Such a file is stored as
a new PNG of Pillow's pixels.
"""

import re
import zlib

from PIL import Image

JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # not stuffing, a restart or padding
JPEG_START_OF_SCAN, JPEG_END = 0xDA, 0xD9
# Huffman-coded frames and their tables, application segments, and comments.
JPEG_SEGMENTS = {0xC0, 0xC1, 0xC2, 0xC4, 0xDA, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE}
# Only ancillary chunks, which start in lower case, may surround the image data.
PNG_CHUNK_ORDER = re.compile(
    rb"IHDR([a-z][A-Za-z][A-Z][A-Za-z])*(IDAT)+([it]..[tf]|zTXt|tIME)*IEND"
)


def is_standard_jpeg(data: bytes, image: Image.Image) -> bool:
    offset, coefficient_count = 2, 0
    while (match := JPEG_MARKER.search(data, offset)) and match[0][1] in JPEG_SEGMENTS:
        offset = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        if match[0][1] == JPEG_START_OF_SCAN and match.end() + 6 <= offset <= len(data):
            first, last, precision = data[offset - 3 : offset]
            if not precision & 15:  # this scan has the last bit of its coefficients
                coefficient_count += data[match.end() + 2] * (last - first + 1)
    # Each libjpeg version interpolates the missing scans of a progressive file differently.
    is_complete = coefficient_count == 64 * len(image.mode)
    return is_complete and match is not None and match[0][1] == JPEG_END


def is_standard_png(data: bytes, image: Image.Image) -> bool:
    offset, chunk_types, blocks = 8, list[bytes](), []
    while chunk_types[-1:] != [b"IEND"]:
        end = offset + 8 + int.from_bytes(data[offset : offset + 4])
        if zlib.crc32(memoryview(data)[offset + 4 : end]).to_bytes(4) != data[end : end + 4]:
            return False
        chunk_types.append(data[offset + 4 : offset + 8])
        blocks += [data[offset + 8 : end]] if chunk_types[-1] == b"IDAT" else []
        offset = end + 4
    if not PNG_CHUNK_ORDER.fullmatch(b"".join(chunk_types)) or {b"tRNS", b"acTL"} & {*chunk_types}:
        return False
    # IHDR: 13 bytes, 8 bits per band, and no interlacing, which would change the size below.
    if data[11] != 13 or data[24] != 8 or data[26:29] != bytes(3):
        return False
    # Pillow stops at the last row. libpng also requires the end of the stream, and its window size.
    size, stream = image.height * (1 + image.width * len(image.mode)), b"".join(blocks)
    decompressor = zlib.decompressobj()
    try:
        is_complete = len(decompressor.decompress(stream, size + 1)) == size and decompressor.eof
    except zlib.error:
        return False
    return is_complete and 256 << (stream[0] >> 4) >= min(size, 2**zlib.MAX_WBITS)


def is_copyable(data: bytes, image: Image.Image) -> bool:
    if image.mode not in ("RGB", "L"):
        return False
    if image.format == "JPEG":
        return is_standard_jpeg(data, image)
    return image.format == "PNG" and is_standard_png(data, image)
