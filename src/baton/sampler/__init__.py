"""Generation: token ids in, token ids out."""

from baton.sampler.interface import Sampler as Sampler
from baton.sampler.scheduler import NativeSampler as NativeSampler
