"""From a file's bytes to the pixels that a viewer shows."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from typing import Any

from PIL import ExifTags, Image, UnidentifiedImageError

from baton.images.files import ImageError

MAX_PIXELS = 80_000_000
# Pillow knows many more, and for some of them it starts another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or PPM"
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels, which is the limit. Resize it"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LOADING = threading.Lock()  # a user's one object may be in many rows


def measure(data: bytes) -> tuple[int, int]:
    """The width and height as shown. Only decoding tells that a file is whole."""
    with _checking():
        image = _open(data)
        _check(image)
        size = image.size
        is_scaled = image.draft(None, (1, 1))  # a JPEG is read to its end all the same
        image.load()
        width, height = size if is_scaled else image.size  # a TIFF turns itself as it loads
        return (height, width) if _orientation(image) > 4 else (width, height)


def decode(data: bytes) -> Image.Image:
    """Of bytes that `measure` has passed. An animation gives its first frame."""
    return _shown(_open(data))


def encode(given: Any) -> tuple[bytes, int, int]:
    """A PNG of a PIL image or an array as it is shown, with its width and height."""
    with _checking():
        image = given if isinstance(given, Image.Image) else Image.fromarray(given)
        if image.format in ("EPS", "WMF"):
            raise UnidentifiedImageError
        _check(image)
        with _LOADING:
            image.load()
            _orientation(image)  # which the image reads once, and keeps
        shown = _shown(image)
        shown.save(buffer := BytesIO(), "PNG", compress_level=1)
        return buffer.getvalue(), *shown.size


@contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"is not a {_NAMES} file, or is damaged. Save it as one") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(_TOO_LARGE) from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ImageError(f"cannot be decoded ({error!s:.200}). Replace it") from None


def _open(data: bytes) -> Image.Image:
    return Image.open(BytesIO(data), formats=_formats())


@cache
def _formats() -> list[str]:
    with _LOADING:
        Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def _check(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ImageError(_TOO_LARGE)
    if not (image.width and image.height):
        raise ImageError("has no pixels. Replace it")
    if image.mode in ("I", "F") and not _is_16_bit(image):
        raise ImageError(
            "has signed or 32-bit values, with no set white. Scale them to 8 or 16 bits"
        )


def _is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # a viewer passes over damaged tags, whatever is wrong with them
        if (value := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
            return int(value)
    return 1


def _shown(image: Image.Image) -> Image.Image:
    """A new image without tags, so that nothing turns it a second time."""
    image.load()
    turn, profile = _TURNS.get(_orientation(image)), image.info.get("icc_profile")
    if _is_16_bit(image):
        image = _in_8_bits(image)
    if image.mode == "La":  # from which Pillow has no other way
        image = image.convert("LA")
    if image.has_transparency_data:
        clear = image.convert("RGBA")
        colours = _in_srgb(clear.convert("L") if image.mode in ("L", "LA") else clear, profile)
        shown = Image.new("RGB", image.size, "white")
        shown.paste(colours, mask=clear)
    else:
        shown = _in_srgb(image, profile)
    shown.info = {}
    return shown if turn is None else shown.transpose(turn)


def _in_8_bits(image: Image.Image) -> Image.Image:
    import numpy

    values = numpy.asarray(image)
    grey = (values >> 8).astype(numpy.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError):  # a viewer ignores one that does not fit
            own = ImageCms.ImageCmsProfile(BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(own):
                source = image if image.mode in ("L", "CMYK") else image.convert("RGB")
                srgb = ImageCms.createProfile("sRGB")
                if converted := ImageCms.profileToProfile(source, own, srgb, outputMode="RGB"):
                    return converted
    return image.convert("RGB")
