"""gpt-oss. Its sinks reach the attention function as an argument, and need nothing here."""

from baton.model.architectures.base import Architecture

ARCHITECTURES = {"gpt_oss": Architecture(norms={"GptOssRMSNorm": 0}, activation_copies=7)}
