"""A stand-in for DuckBrain, for tests, benchmarks and the demo.

It imports nothing else of the project, so it cannot share a mistake with the client that it
tests. `StandIn` serves it over HTTP and injects faults; `Brain` is the same logic without sockets.
"""

from proxy.testing.brain import Brain
from proxy.testing.messages import Grant, Request, Response
from proxy.testing.server import Fault, Seen, StandIn

__all__ = ["Brain", "Fault", "Grant", "Request", "Response", "Seen", "StandIn"]
