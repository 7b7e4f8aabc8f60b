"""A copy of DuckBrain's token bucket for one credential, kept true by its headers. No I/O."""

import math
from dataclasses import dataclass

from proxy.duckbrain.replies import Reply


@dataclass
class Budget:
    # Requests a minute. None until DuckBrain has said, and then nothing but a 429 holds requests back.
    limit: float | None = None
    tokens: float = 0.0
    counted_at: float = 0.0
    paused_until: float = 0.0
    in_flight: int = 0
    # When background work last had a token.
    spared_at: float = -math.inf
    # How many reads have gone ahead of a waiting send.
    reads_in_a_row: int = 0

    def wait(self, now: float, *, reserve: float = 0) -> float:
        """How long until a request may go, and leave `reserve` tokens."""
        self._refill(now)
        # Just short of a whole token counts, or rounding would set a timer for no time at all.
        lacking = 1 + reserve - self.tokens
        for_token = lacking * 60 / self.limit if self.limit and lacking > 0.001 else 0
        return max(for_token, self.paused_until - now, 0)

    def take(self) -> None:
        self.tokens -= 1
        self.in_flight += 1

    def give_back(self, *, used: bool) -> None:
        self.in_flight -= 1
        # A request may pass through without a token, and DuckBrain's bucket knows no debt.
        self.tokens = max(self.tokens + (not used), -self.in_flight)

    def observe(self, reply: Reply, now: float, *, is_post: bool = False) -> None:
        """Learn from the reply to a request that is still counted as in flight."""
        self._refill(now)
        limit, remaining = reply.number("x-ratelimit-limit"), reply.number("x-ratelimit-remaining")
        if limit and remaining is not None:
            others = self.in_flight - 1
            # Requests in flight may not be in DuckBrain's count yet, and the header drops the fraction.
            least = remaining - others
            # A count that has proved too high starts again from the least. If it kept a fraction, a resend
            # could meet a 429 for ever, after its look had spent the last whole token.
            counted = self.tokens if self.tokens < remaining + 1 else least
            self.tokens = max(counted, least) if limit == self.limit else least
            self.limit = limit
        elif 200 <= reply.status < 300:
            # November exempts some routes, such as `/health`. A write shows that there is no limit at all.
            self.tokens += 1
            self.limit = None if is_post else self.limit
        if reply.status == 429:
            # DuckBrain rounds its wait up to a second, and the count of tokens is more exact than that.
            rounding = 1 if limit and remaining == 0 else 0
            self.paused_until = max(self.paused_until, now + (reply.retry_after or 1) - rounding)

    def _refill(self, now: float) -> None:
        if self.limit:
            self.tokens = min(self.tokens + (now - self.counted_at) * self.limit / 60, max(self.limit, 1))
        self.counted_at = now
