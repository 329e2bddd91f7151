"""The driver of one run of scale.py, on whichever release is on its path.

python scale_run.py SETTINGS.json
"""

import json
import sys
import zlib
from pathlib import Path


def compute_score(data_source, solution_str, ground_truth, extra_info=None, work=0) -> float:
    """It differs within a group. `work` is a number of additions to make first."""
    sum(range(work))
    return zlib.crc32(solution_str[-100:].encode()) / 2**32


if __name__ == "__main__":
    import baton
    from baton.config import Config

    settings = json.loads(Path(sys.argv[1]).read_text())
    if "rollout_workers" not in Config.model_fields["cluster"].annotation.model_fields:
        settings.pop("cluster.rollout_workers", None)
    baton.train(settings)
