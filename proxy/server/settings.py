"""What a running proxy is told."""

from proxy.inputs import Endpoint
from proxy.settings import BadSettings, Settings

__all__ = ["BadSettings", "Endpoint", "Settings"]
