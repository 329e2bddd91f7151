"""Keep runs that start together, as a sweep's do, from saving over each other's checkpoints."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from baton.checkpoint.paths import StoragePath
from baton.checkpoint.reader import Checkpoint
from baton.checkpoint.series import numbered
from baton.checkpoint.storage import LocalPath
from baton.config import Config
from baton.errors import CheckpointError, ConfigError
from baton.run.folders import checkpoint_dir, output_dir
from baton.support.aio import in_thread

_LOOK_S = 10.0  # training does not wait out an outage, which the save itself reports


@contextmanager
def holding_checkpoint_dir(config: Config) -> Iterator[None]:
    """Lock a `checkpoint.dir` on a file system. Within the run folder, that one's lock serves."""
    root = checkpoint_dir(config)
    with ExitStack() as stack:
        if isinstance(root, LocalPath) and not Path(str(root)).is_relative_to(output_dir(config)):
            try:
                stack.enter_context(FileLock(str(root / ".lock"), blocking=False))
            except Timeout:
                raise ConfigError(
                    f"checkpoint.dir is {root}, which another run is using. Give each run its own."
                ) from None
            except (OSError, NotImplementedError):
                pass  # the ranks say if they cannot write there, and each save looks for others
        yield


async def why_taken(root: StoragePath, run_id: str) -> str | None:
    """For a place that cannot be locked, such as a URL: whether another run has saved there."""
    with suppress(OSError, CheckpointError):  # the time-out is one too
        found = asyncio.wrap_future(in_thread(partial(_newest_run, root)))
        run = await asyncio.wait_for(found, _LOOK_S)
        if run.get("id", run_id) != run_id:
            return (
                f"The run in {run['settings']['output_dir']} saves to {root} too, and would lose "
                "its checkpoint. Give each run its own checkpoint.dir."
            )
    return None


def _newest_run(root: StoragePath) -> dict[str, Any]:
    for place in numbered(root).values():
        with suppress(CheckpointError):  # it is being written, or is damaged
            checkpoint = Checkpoint(place)
            return checkpoint.part("run") if "run" in checkpoint.parts else {}
    return {}
