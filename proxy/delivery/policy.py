"""The settings of a delivery. Times are seconds."""

from typing import NamedTuple

from proxy.duckbrain.write import BODY_LIMIT


class Policy(NamedTuple):
    # How long a caller waits for its answer.
    deadline: float = 8.0
    # How long a delivery waits for a reply. Far longer, since a late reply saves a search.
    upstream_timeout: float = 120.0
    # How long a POST whose outcome is unknown is given to land.
    settle: float = 10.0
    max_attempts: int = 12
    max_body: int = BODY_LIMIT
    # Whether to refuse attributes that blind an August DuckBrain.
    guard: bool = True
