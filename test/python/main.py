"""main.py [PATTERN]...: runs the tests, and prints the result lines that contrib/check counts."""

import faulthandler
import os
import sys
import time
import unittest

HANG_TIMEOUT_SECONDS = 120


class Result(unittest.TestResult):
    def startTest(self, test: unittest.TestCase) -> None:
        super().startTest(test)
        self.name = "Python" + test.id().split(".", 1)[1].replace(".test_", ".")
        self.start = time.monotonic()
        self.initial_counts = len(self.errors), len(self.failures), len(self.skipped)
        faulthandler.dump_traceback_later(HANG_TIMEOUT_SECONDS, exit=True)
        print(f"[ RUN      ] {self.name}", flush=True)

    def stopTest(self, test: unittest.TestCase) -> None:
        errors, failures, skips = self.initial_counts
        new_failures = self.errors[errors:] + self.failures[failures:]
        for _, text in new_failures + self.skipped[skips:]:
            print(text)
        status = " FAILED " if new_failures else " SKIPPED" if self.skipped[skips:] else "      OK"
        print(f"[ {status} ] {self.name} ({(time.monotonic() - self.start) * 1000:.0f} ms)")


os.environ["UCX_NET_DEVICES"] = "lo"
loader, result = unittest.TestLoader(), Result()
loader.testNamePatterns = [f"*{pattern}*" for pattern in sys.argv[1:]] or None
loader.discover(os.path.dirname(__file__), "*_test.py").run(result)
sys.exit(not result.wasSuccessful() or not result.testsRun)
