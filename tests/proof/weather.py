"""The chances of one simulated run: which faults it has, and when they strike."""

from collections import Counter
from random import Random

# What can become of one request, or of one commit, with its chance in a run that has the fault.
OF_A_POST = {
    "reset before storing": 0.15,
    "reset after storing": 0.15,
    "late landing": 0.15,
    "201 that stored nothing": 0.15,
    "500 after storing": 0.05,
    "503 that stored nothing": 0.08,
    "slow reply": 0.08,
}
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
FAULTS = (*OF_A_POST, *OF_A_READ, *OF_A_COMMIT, *OF_A_CALL, *OF_A_STEP, *OTHERS)


class Weather(Random):
    """A run has only some of the faults, since a run with all of them seldom gets far into any."""

    def __init__(self, seed):
        super().__init__(seed)
        share = self.choice([0.2, 0.4, 0.7])
        self.faults = {fault for fault in FAULTS if self.random() < share}
        self.struck = Counter()

    def draw(self, chances):
        """The fault that strikes now, if any."""
        for fault, chance in chances.items():
            if fault in self.faults and self.random() < chance:
                self.struck[fault] += 1
                return fault
        return None

    def clear(self):
        self.faults = set()
