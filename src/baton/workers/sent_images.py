"""Images on their way to a sampler, which gets the bytes once and after that only their digest.

Both ends forget an image once a whole step has passed without it. They need not agree: a sampler
that lacks one says so, and the request is sent again in full.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from baton.images import ImageRef
from baton.records import Request

_STORE_BYTES = 512 << 20


class _Sent(NamedTuple):
    """It stands for an image within a request, and has no way to any pixels."""

    digest: str


class SentImages:
    """The driver's record of what one replica has been sent."""

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._earlier: set[str] = set()

    def pack(self, requests: Mapping[int, Request], in_full: set[int]) -> dict[int, Request]:
        """The requests of one call. Equal images become one object, which is pickled once."""
        needed = {s.image.digest for t in in_full & requests.keys() for s in requests[t].images}
        packed: dict[str, ImageRef | _Sent] = {}
        for image, _ in (span for request in requests.values() for span in request.images):
            if (digest := image.digest) not in packed:
                is_there = digest in self._recent or digest in self._earlier
                packed[digest] = _Sent(digest) if is_there and digest not in needed else image
        self._recent.update(packed)
        return {ticket: _with(r, packed.__getitem__) for ticket, r in requests.items()}

    def age(self) -> None:
        self._earlier, self._recent = self._recent, set()


class ImageStore:
    """The images that a sampler has been sent. When it is full, the longest unused ones go."""

    def __init__(self) -> None:
        self._images: OrderedDict[str, ImageRef] = OrderedDict()
        self._recent: set[str] = set()
        self._bytes = 0

    def unpack(self, requests: Mapping[int, Request]) -> dict[int, Request | None]:
        """Each request as it was, or None if one of its images is no longer here."""
        images = self._images
        for image, _ in (span for request in requests.values() for span in request.images):
            if isinstance(image, ImageRef) and image.digest not in images:
                images[image.digest] = image
                self._bytes += len(image.data)
            if image.digest in images:
                images.move_to_end(image.digest)
                self._recent.add(image.digest)
        whole = {
            ticket: _with(request, images.__getitem__)
            for ticket, request in requests.items()
            if all(span.image.digest in images for span in request.images)
        }
        self._drop_while(lambda _: self._bytes > _STORE_BYTES)
        return {ticket: whole.get(ticket) for ticket in requests}

    def age(self) -> None:
        self._drop_while(lambda digest: digest not in self._recent)
        self._recent = set()

    def _drop_while(self, is_unwanted: Callable[[str], bool]) -> None:
        while self._images and is_unwanted(next(iter(self._images))):
            self._bytes -= len(self._images.popitem(last=False)[1].data)


def _with(request: Request, image_of: Callable[[str], Any]) -> Request:
    spans = tuple(span._replace(image=image_of(span.image.digest)) for span in request.images)
    return replace(request, images=spans) if spans else request
