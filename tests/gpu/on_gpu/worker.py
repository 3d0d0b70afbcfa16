"""One process of the pool: python -m gpu.on_gpu.worker SCRATCH PATTERN TESTS...

It runs each matching test that no other has claimed, and reports in lines of JSON.
"""

import collections
import faulthandler
import hashlib
import json
import os
import re
import sys
from pathlib import Path

import pytest

HUNG = 240  # seconds


class Worker:
    def __init__(self, scratch, pattern):
        self._scratch, self._pattern = Path(scratch), pattern
        self._pool, self._log = os.fdopen(os.dup(1), "w"), os.dup(2)
        os.dup2(2, 1)
        self._reports, self._uncollected = [], []

    def _tell(self, *facts):
        print(json.dumps(facts), file=self._pool, flush=True)

    def _claim(self, name):
        try:
            (self._scratch / hashlib.sha256(name.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def pytest_collectreport(self, report):
        if not report.passed:
            self._uncollected.append(report)

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        self._tell("collected", len(session.items) + len(self._uncollected))
        for report in self._uncollected:
            if self._claim(report.nodeid):
                self._tell("ended", report.nodeid, report.outcome, 0, report.longreprtext)
        for item in _most_varied_first(session.items):
            if re.search(self._pattern, item.nodeid) and self._claim(item.nodeid):
                self._run(item)
        return True

    def _run(self, item):
        self._reports = reports = []
        self._tell("started", item.nodeid)
        faulthandler.dump_traceback_later(HUNG, exit=True, file=self._log)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        failures = [report.longreprtext[-4000:] for report in reports if report.failed]
        fault = _fault_of_the_gpu()
        faulthandler.cancel_dump_traceback_later()
        is_skipped = any(report.skipped for report in reports)
        outcome = "failed" if failures or fault else "skipped" if is_skipped else "passed"
        seconds = sum(report.duration for report in reports)
        self._tell("ended", item.nodeid, outcome, seconds, "\n".join([*failures, fault]))
        if fault:
            os._exit(1)  # Every later test would fail too. The pool starts a new process.


def _fault_of_the_gpu():
    """A kernel's fault may show only after its test has ended."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # The other processes share the GPU.
        except RuntimeError as error:
            return str(error)
    return ""


def _most_varied_first(items):
    """Every test's first case, then every test's second, and so on."""
    seen, ranks = collections.Counter(), {}
    for item in items:
        function = item.nodeid.partition("[")[0]
        ranks[item] = seen[function]
        seen[function] += 1
    return sorted(items, key=ranks.get)


if __name__ == "__main__":
    scratch, pattern, *tests = sys.argv[1:]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    status = pytest.main([*options, *tests], plugins=[Worker(scratch, pattern)])
    sys.exit(0 if status == pytest.ExitCode.TESTS_FAILED else status)
