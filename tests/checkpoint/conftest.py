import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
from checkpoint import forks


@pytest.fixture(scope="session")
def forked():
    """Call a function of `ranks` or `faults` on so many gloo ranks, and give their results."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, forks.prepare) as pool:

        def call(size, function, *arguments):
            results = pool.submit(forks.run, dict(os.environ), size, function, arguments).result()
            return [pickle.loads(result) for result in results]

        yield call
