"""The manual's examples."""

import re
import subprocess
import sys
from pathlib import Path

from support import WorkerTestCase

DOCS = Path(__file__).resolve().parents[2] / "docs"
EXAMPLES = sorted(DOCS.glob("examples/python/*.py"))


class Examples(WorkerTestCase):
    def test_output_matches_the_comments(self) -> None:
        self.assertTrue(EXAMPLES)
        for path in EXAMPLES:
            output = subprocess.check_output([sys.executable, "-B", path], text=True)
            self.assertEqual(output.splitlines(), re.findall(r"print.*  # (.*)", path.read_text()))

    def test_the_manual_quotes_each_example(self) -> None:
        blocks = re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text("utf-8"), re.S)
        self.assertCountEqual(blocks, [path.read_text() for path in EXAMPLES])
