"""The page of `baton report`. It needs a run's files alone, and neither torch nor the model."""

from baton.report.page import write_report as write_report
