"""The chances of one simulated run: which faults it has, and when they strike."""

from collections import Counter
from random import Random

# What can become of one request, or of one commit, with its chance in a run that has the fault.
OF_A_WRITE = {
    "reset before storing": 0.15,
    "reset after storing": 0.15,
    "late landing": 0.15,
    "201 that stored nothing": 0.15,
    "500 after storing": 0.05,
    "503 that stored nothing": 0.08,
    "slow reply": 0.08,
}
OF_A_PUT = {"half a PUT": 0.3}
OF_A_READ = {"reset read": 0.08, "500 on a read": 0.08, "slow read": 0.05}
OF_A_COMMIT = {"failing commit": 0.05, "stalling disk": 0.02, "power cut in a commit": 0.015}
OF_A_CALL = {"caller hangs up": 0.25, "answer lost": 0.05}
# At any moment at which the proxy touches the disk or the network, or answers.
OF_A_STEP = {"power cut": 0.006}
# Those that come at a time of their own, or are part of the set-up.
OTHERS = (
    *("refused", "429", "blind namespace", "torn line", "clock skew", "clock jump"),
    *("orderly restart", "operator"),
)
BASIC = (*OF_A_WRITE, *OF_A_READ, *OF_A_COMMIT, *OF_A_CALL, *OF_A_STEP, *OTHERS)
# What a run can have beyond callers that POST and retry, with the share of the runs that have it.
EXTRAS = {
    "MCP": 0.3,
    "changing caller": 0.5,
    "half a PUT": 0.5,
    "record of an earlier month": 0.15,
    "altered records": 0.2,
    "operator within the process": 0.3,
    "key that may not write": 0.05,
    "caller that never retries": 0.03,
    "two callers of one value": 0.03,
    "tireless caller": 0.02,
    "hanging namespace": 0.01,
    "pause": 0.15,
    "bypassing writer": 0.2,
    "spooling caller": 0.1,
    "long backlog": 0.01,
}
# Those that come in a long outage. A run has at most one.
OF_THE_CLOCK = ("clock set back", "clock set forward", "suspend")
FAULTS = (*BASIC, *EXTRAS, *OF_THE_CLOCK)


class Weather(Random):
    """A run has only some of the faults, since a run with all of them seldom gets far into any."""

    def __init__(self, seed, *, basic=False, only=()):
        """With `basic` the run has none of `EXTRAS`, and with `only` it has just those faults, more often."""
        super().__init__(seed)
        share = self.choice([0.2, 0.4, 0.7])
        self.faults = {fault for fault in BASIC if self.random() < share}
        if not basic:
            self.faults |= {extra for extra, share in EXTRAS.items() if self.random() < share}
            # By the seed and not by a draw, so that the other seeds keep their runs.
            self.faults |= set(OF_THE_CLOCK[seed % 37 :][:1])
        self.faults = set(only) or self.faults
        self._boost = 3 if only else 1
        self.struck = Counter()

    def draw(self, chances):
        """The fault that strikes now, if any."""
        for fault, chance in chances.items():
            if fault in self.faults and self.random() < chance * self._boost:
                self.struck[fault] += 1
                return fault
        return None

    def strikes(self, fault):
        """Whether the run has this fault, which is then counted."""
        self.struck[fault] += fault in self.faults
        return fault in self.faults

    def clear(self):
        self.faults = set()
