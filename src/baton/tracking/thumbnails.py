"""A small copy of each image that a folder's responses refer to, for the report.

It lies in the folder of the first step that had it, so that a resume can take steps back.
"""

import logging
import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from baton.errors import BatonError
from baton.images import ImageRef
from baton.images.values import refs_in
from baton.records import Rollout
from baton.support.aio import in_thread

logger = logging.getLogger(__name__)

LONGEST_SIDE = 256
_THREADS = 4  # each holds the images of one response in memory
_NAME = re.compile(r"step_(\d+)/([0-9a-f]{32})\.jpg(\.partial)?")


def thumbnail_files(folder: Path) -> dict[str, Path]:
    """Those of a run's or an evaluation's folder, by the digests of their images."""
    return {name[2]: path for name, path in _files(folder) if not name[3]}


def _files(folder: Path) -> Iterator[tuple[re.Match[str], Path]]:
    for path in folder.glob("thumbnails/step_*/*"):
        if name := _NAME.fullmatch(f"{path.parent.name}/{path.name}"):
            yield name, path


class Thumbnails:
    """Writes them on threads of its own. One that fails is a warning, and never ends a run."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._has_warned = folder, False
        self._known: set[str] = set()
        self._batches: deque[Future[None]] = deque()

    def go_back_to(self, step: int) -> None:
        """Keep those of the steps up to `step`, or none if that is 0."""
        self._known = set()
        for name, path in list(_files(self._folder)):
            if int(name[1]) <= step > 0 and not name[3]:
                self._known.add(name[2])
            else:
                path.unlink()
        for path in (*self._folder.glob("thumbnails/step_*"), self._folder / "thumbnails"):
            with suppress(OSError):  # it is in use
                path.rmdir()

    def add(self, step: int, rollout: Rollout) -> None:
        new = list({i.digest: i for i in _images(rollout) if i.digest not in self._known}.values())
        if not new:
            return
        self._known.update(image.digest for image in new)
        if len(self._batches) == _THREADS:
            self._batches.popleft().exception()
        self._batches.append(in_thread(partial(self._write, step, new), "baton-thumbnails"))

    def finish(self) -> None:
        while self._batches:
            self._batches.popleft().exception()

    def _write(self, step: int, images: Sequence[ImageRef]) -> None:
        folder = self._folder / "thumbnails" / f"step_{step}"
        for image in images:
            draft = folder / f"{image.digest}.jpg.partial"
            try:
                (small := image.open()).thumbnail((LONGEST_SIDE, LONGEST_SIDE))
                small.info.clear()  # a photo's comment would be copied
                folder.mkdir(parents=True, exist_ok=True)
                small.save(draft, "JPEG", quality=80, subsampling=0, optimize=True)
                draft.replace(draft.with_suffix(""))
            except (OSError, BatonError) as error:
                self._known.discard(image.digest)
                with suppress(OSError):
                    draft.unlink()
                if not self._has_warned:
                    self._has_warned = True
                    logger.warning("The report will lack some images. In %s: %s", folder, error)


def _images(rollout: Rollout) -> list[ImageRef]:
    """An agent may have shown the model other images than the row's, and kept some from it."""
    seen = [span.image for span in (*rollout.prompt.images, *rollout.images)]
    return seen + refs_in([rollout.prompt.content, rollout.messages])
