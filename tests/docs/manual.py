"""The pages of the manual, and their samples."""

import ast
import asyncio
import inspect
import re

from harness import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def blocks(page, language):
    return [code for kind, code in FENCED.findall(PAGES[page].read_text()) if kind == language]


class Sample:
    """The one Python block of a page that has `marker` in it."""

    def __init__(self, page, marker):
        (self.text,) = [code for code in blocks(page, "python") if marker in code]
        self.page = page

    def use_port(self, port):
        """Makes the sample use `port` instead of the port in its text."""
        self.port, self.address = port, f"127.0.0.1:{port}"

    def run(self, **context):
        """Runs the sample, and returns its global variables."""
        source = re.sub(r"(?<=127\.0\.0\.1:)\d+|(?<=port=)\d+", str(self.port), self.text)
        assert set(re.findall(r'"([\w.-]+):\d{4,5}"', source)) <= {"127.0.0.1"}
        names = {}
        exec(Sample("concepts.md", "import torch\n").text, names)
        names |= context
        code = compile(source, str(PAGES[self.page]), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(outcome := eval(code, names)):
            asyncio.run(outcome)
        return names
