"""Folders for baton's own use, which the machine's other users can neither read nor fill."""

import os
from pathlib import Path


def private_folder(path: Path) -> Path:
    """Create it, or close the one that is there. One that another user owns is an OSError."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.stat().st_uid != os.geteuid():
        raise PermissionError(f"{path} belongs to another user")
    path.chmod(0o700)
    return path
