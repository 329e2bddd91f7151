import zlib


def score(response):
    return zlib.crc32(response.encode()) / 2**32
