"""What senders and receivers have in common: a link, which lasts from one hand-over to the next."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from baton.controller import Dispatch, Worker, register
from baton.errors import SyncError
from baton.sync.config import Transport
from baton.sync.link import Broken, Link


class Member(Worker):
    """Methods that begin with `sync_` are the manager's to call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sync_links: dict[str, Link] = {}

    async def sync_open(
        self, link_id: str, transport: Transport, rank: int, world_size: int, address: str
    ) -> Any:
        link = self._sync_links[link_id] = Link(transport, rank, world_size, address)
        try:
            return await link.prepare()
        except Broken as error:
            raise SyncError(f"The back end cannot start: {error}") from None

    @register(Dispatch.ONE_TO_ALL)
    def sync_close(self, link_id: str) -> None:
        if link := self._sync_links.pop(link_id, None):
            link.close()

    def _sync_link(self, link_id: str) -> Link:
        if link_id not in self._sync_links:
            raise Broken  # closed already, as another member has failed
        return self._sync_links[link_id]


def checked(tensors: Any, method: str) -> Mapping[str, Tensor]:
    if not isinstance(tensors, Mapping):
        raise SyncError(
            f"{method}() returned a {type(tensors).__name__}. Return a mapping from names to "
            "tensors, such as dict(model.named_parameters())."
        )
    return tensors


def check_memory(name: str, tensor: Tensor, method: str) -> None:
    """Copying to or from a storage that has been resized to nothing would crash the process."""
    if tensor.numel() and (tensor.is_meta or not tensor.untyped_storage().nbytes()):
        raise SyncError(f"{name} from {method}() has no memory behind it. Allocate it first.")
