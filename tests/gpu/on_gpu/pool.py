"""Runs tests in several processes, and replaces each that crashes, hangs or loses its GPU."""

import collections
import json
import os
import queue
import subprocess
import tempfile
import threading
import time


class Pool:
    """`record` is called with each test's name, outcome, seconds and details. None runs twice."""

    def __init__(self, python, tests, jobs, scratch, record):
        self._command = [*python, "-m", "gpu.on_gpu.worker", str(scratch)]
        self._tests, self._jobs, self._record = tests, jobs, record
        self._collected = 0
        self.counts = collections.Counter()

    def summary(self):
        counts = {**self.counts, "not run": self._collected - self.counts.total()}
        return "Tests: " + (
            ", ".join(f"{n} {kind}" for kind, n in counts.items() if n > 0) or "none"
        )

    def run(self, pattern, seconds):
        """Runs the tests whose names match, for at most this long."""
        if seconds <= 0:
            return
        deadline, news = time.monotonic() + seconds, queue.SimpleQueue()
        workers = {
            _Worker([*self._command, pattern, *self._tests], news) for _ in range(self._jobs)
        }
        try:
            while workers and time.monotonic() < deadline:
                try:
                    worker, kind, *facts = news.get(timeout=0.2)
                except queue.Empty:
                    continue
                if kind == "collected":
                    (self._collected,) = facts
                elif kind == "started":
                    worker.test, worker.since, worker.has_worked = *facts, time.monotonic(), True
                elif kind == "ended":
                    self._count(*facts)
                    worker.test = None
                elif kind == "exited":
                    workers.remove(worker)
                    workers.update(self._replacements(worker, news, *facts))
        finally:
            for worker in workers:
                worker.process.kill()
            for worker in workers:
                worker.process.wait()
                if worker.test:
                    self._count(worker.test, "stopped", time.monotonic() - worker.since, "")

    def _replacements(self, worker, news, status, output):
        details = f"Its process ended with status {status}.\n{output[-4000:]}"
        if worker.test or (status and not worker.has_worked):
            self._count(worker.test or "pytest", "failed", time.monotonic() - worker.since, details)
        if worker.test or (status and worker.has_worked):
            yield _Worker(worker.process.args, news)

    def _count(self, test, outcome, seconds, details):
        self.counts[outcome] += 1
        self._record(test, outcome, seconds, details)


class _Worker:
    def __init__(self, command, news):
        self.test, self.since, self.has_worked = None, time.monotonic(), False
        log = tempfile.TemporaryFile("w+", errors="replace")
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        )
        threading.Thread(target=self._listen, args=(news, log), daemon=True).start()

    def _listen(self, news, log):
        with log, self.process.stdout as lines:
            for line in lines:
                if line.endswith(b"\n"):  # A process that is killed may leave half a line.
                    news.put((self, *json.loads(line)))
            status = self.process.wait()
            log.seek(0)
            news.put((self, "exited", status, log.read()))
