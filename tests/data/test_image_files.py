"""One image, in each form and format, against the pixels that a viewer shows."""

import base64
import gc
import os
import pickle
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import numpy
import pytest
from PIL import Image, ImageCms, ImageOps

from baton.errors import DataError
from baton.images import files, read_image, read_parts
from baton.images.spool import Spool

NOISE = Image.fromarray(numpy.random.default_rng(0).integers(0, 256, (16, 24, 3), "uint8"))


def saved(image, kind="PNG", **options):
    image.save(buffer := BytesIO(), kind, **options)
    return buffer.getvalue()


PNG = saved(NOISE)
TEXT = base64.b64encode(PNG).decode()


def shown(given):
    image = read_image(given, "row 1")
    assert (image.width, image.height) == image.open().size
    assert image.open().mode == "RGB"
    return image.open()


def test_each_form_gives_the_same_image(tmp_path):
    (path := tmp_path / "a b é.png").write_bytes(PNG)
    url = f"data:image/png;base64,{TEXT}"
    forms = [PNG, bytearray(PNG), path, f" {path} ", path.as_uri(), f"file://{path}", url, TEXT]
    forms += [base64.encodebytes(PNG).decode(), base64.urlsafe_b64encode(PNG).decode().rstrip("=")]
    forms += [{"bytes": PNG, "path": "gone.png"}, {"bytes": None, "path": str(path)}, {"url": url}]
    forms += [tmp_path / "a b e\u0301.png"]
    assert {read_image(form, "") for form in forms} == {read_image(PNG, "")}
    assert read_image(f"{tmp_path.name}\\{path.name}", "", folder=tmp_path.parent).path == str(path)
    for form in (PNG, NOISE, numpy.asarray(NOISE), Image.open(path)):
        assert shown(form).tobytes() == NOISE.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_once_by_its_tag(kind):
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        data = saved(NOISE, kind, exif=exif)
        wanted = ImageOps.exif_transpose(Image.open(BytesIO(data))).convert("RGB")
        assert wanted.size == ((16, 24) if orientation > 4 else (24, 16))
        for form in (data, Image.open(BytesIO(data)), shown(data)):
            assert (shown(form).size, shown(form).tobytes()) == (wanted.size, wanted.tobytes())


def _palette():
    image = Image.new("P", (2, 1))
    image.putpalette([0, 0, 0, 200, 10, 20])
    image.putpixel((1, 0), 1)
    return image


def _two(mode, *pixels):
    image = Image.new(mode, (2, 1))
    image.putdata(pixels)
    return image


WHITE, BLACK, RED, GREY = (255, 255, 255), (0, 0, 0), (200, 10, 20), (128, 128, 128)
LOOKS = {
    "palette": (saved(_palette()), BLACK, RED),
    "clear palette": (saved(_palette(), transparency=0), WHITE, RED),
    "clear GIF": (saved(_palette(), "GIF", transparency=0), WHITE, RED),
    "one bit": (saved(_two("1", 0, 255)), BLACK, WHITE),
    "grey": (saved(_two("L", 0, 128), "BMP"), BLACK, GREY),
    "clear grey": (saved(_two("LA", (0, 0), (0, 127))), WHITE, GREY),
    "16 bits": (saved(_two("I;16", 200, 128 * 257)), BLACK, GREY),
    "clear 16 bits": (saved(_two("I;16", 200, 128 * 257), transparency=200), WHITE, GREY),
    "16-bit PGM": (b"P5 2 1 65535 " + struct.pack(">2H", 65535, 128 * 257), WHITE, GREY),
    "CMYK": (saved(_two("CMYK", (0, 0, 0, 0), (55, 245, 235, 0)), "TIFF"), WHITE, RED),
    "alpha": (saved(_two("RGBA", (9, 9, 9, 0), (*RED, 255))), WHITE, RED),
    "clear colour": (saved(_two("RGB", BLACK, RED), transparency=BLACK), WHITE, RED),
    "animation": (
        saved(_palette(), "GIF", save_all=True, append_images=[Image.new("RGB", (2, 1), "blue")]),
        *(BLACK, RED),
    ),
    "damaged tags": (
        saved(_two("RGB", BLACK, RED), exif=b"Exif\0\0xx", icc_profile=b"x"),
        BLACK,
        RED,
    ),
}


@pytest.mark.parametrize("name", LOOKS)
def test_a_file_and_its_pil_image_look_as_in_a_viewer(name):
    data, *wanted = LOOKS[name]
    for form in (data, Image.open(BytesIO(data))):
        assert [shown(form).getpixel((x, 0)) for x in (0, 1)] == wanted


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    red = Image.new("RGB", (1, 1), RED)
    assert shown(saved(red, icc_profile=srgb)).getpixel((0, 0)) == RED
    blue = shown(saved(red, icc_profile=swapped)).getpixel((0, 0))
    assert blue == pytest.approx(RED[::-1], abs=1)


def _claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


BAD = {
    "empty": (b"", "is not a JPEG"),
    "a page": (b"<html>404</html>", "is not a JPEG"),
    "PostScript": (saved(NOISE, "EPS"), "is not a JPEG"),
    "opened PostScript": (Image.open(BytesIO(saved(NOISE, "EPS"))), "is not a JPEG"),
    "cut PNG": (PNG[:-200], "cannot be decoded"),
    "cut JPEG": (saved(NOISE.resize((240, 160)), "JPEG")[:-200], "cannot be decoded"),
    "large": (_claiming(9000, 9000), "80,000,000 pixels"),
    "vast": (_claiming(10**6, 10**6), "80,000,000 pixels"),
    "floats": (Image.new("F", (2, 2)), "32-bit"),
    "no pixels": (Image.new("RGB", (0, 2)), "no pixels"),
    "cut base64": (f"data:image/png;base64,{TEXT[:41]}", "base64"),
    "a number": (7, "is 7. Give a path"),
    "video": ("clip.mp4", "video or audio"),
    "sound": ("data:audio/wav;base64,AAAA", "video or audio"),
    "a bucket": ("s3://bucket/a.png", "cannot fetch"),
    "a size": ({"image": PNG, "max_pixels": 100}, "max_pixels.*model.processor_kwargs"),
    "no name": ("a\0.png", "is not there"),
}


@pytest.mark.parametrize("name", BAD)
def test_what_is_no_whole_image_is_named(name):
    with pytest.raises(DataError, match=f"^row 1: .*{BAD[name][1]}"):
        read_image(BAD[name][0], "row 1")


def test_what_is_no_ordinary_file_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(2**36)
    for name, cause in {"pipe.png": "a pipe", ".": "a folder", "large.png": "64 MiB"}.items():
        with pytest.raises(DataError, match=cause):
            read_image(name, "row 1", folder=tmp_path)


def test_a_file_that_changes_later_is_an_error_and_a_pickle_has_the_bytes(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    image, kept = read_image(path, "", keeps_bytes=False), read_image(path, "")
    sent = pickle.dumps(image)
    path.write_bytes(saved(ImageOps.mirror(NOISE)))
    with pytest.raises(DataError, match=r"a\.png.*has changed"):
        image.open()
    path.unlink()
    with pytest.raises(DataError, match=r"a\.png.*No such file"):
        image.read()
    assert pickle.loads(sent).read() == kept.read() == PNG


def test_a_spool_lasts_as_long_as_its_images():
    image = read_image(PNG, "").on_disk(Spool())
    file = image.extent.spool._file
    assert (image.data, image.read(), os.fstat(file.fileno()).st_nlink) == (b"", PNG, 0)
    del image
    gc.collect(0)
    assert file.closed


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/a.png": 200, "/moved": 302}.get(self.path, 404))
            self.send_header("Location", "/a.png")
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_an_address_is_fetched_only_when_asked(server, tmp_path, monkeypatch):
    url, asked = server
    (path := tmp_path / "a.png").write_bytes(PNG)
    with pytest.raises(DataError, match=r"data\.fetch_images=true"):
        read_image(f"{url}/a.png", "")
    for given in (f"{url}/a.png", path, path.as_uri(), {"path": str(path)}):
        with pytest.raises(DataError, match="Send a data URL"):
            read_image(given, "", allows_paths=False, fetches=True)
    assert not asked
    assert read_image(f"{url}/moved", "", fetches=True).read() == PNG
    with pytest.raises(DataError, match=r"/gone' cannot be fetched \(HTTP 404\)"):
        read_image(f"{url}/gone?key=secret", "", fetches=True)
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(DataError, match="which is the limit"):
        read_image(f"{url}/a.png", "", fetches=True)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "video", "video": "a.mp4"}, "holds video"),
        ({"video": ["1.png", "2.png"]}, "holds video"),
        ({"type": "input_audio", "input_audio": {}}, "holds audio"),
        ({"type": "text", "text": "q", "image": PNG}, "a text or an image"),
        ({"type": "file", "file": {}}, "a text or an image"),
        ({"type": "image", "image": PNG, "resized_width": 28}, "resized_width"),
    ],
)
def test_no_part_is_passed_over(part, message):
    with pytest.raises(DataError, match=message):
        read_parts([part], "row 1", lambda given: read_image(given, "row 1"))
