import contextlib
import io
import json
import sys

from multiworld._cli import main

from harness import until


class Status:
    """Runs `multiworld status --live` in processes of its own."""

    def __init__(self, cluster, store):
        self._cluster, self.store = cluster, store

    def run(self, *options, prepare=lambda: None):
        """Returns the exit status, the output and the errors."""

        def command():
            prepare()
            sys.argv = ["multiworld", "status", self.store, "--live", *options]
            output, errors = io.StringIO(), io.StringIO()
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
                return main(), output.getvalue(), errors.getvalue()

        return self._cluster.start(command).result()

    def worlds(self):
        code, output, errors = self.run("--json")
        assert (code, errors) == (0, "")
        return json.loads(output)

    def until(self, condition, name="w"):
        """Returns the world once it meets the condition."""
        return until(lambda: [w for w in self.worlds() if w["name"] == name and condition(w)])[0]

    def until_members(self, key, values, name="w"):
        return self.until(lambda w: [each.get(key) for each in w["members"]] == values, name)

    def until_text(self, *parts):
        def text():
            output = self.run()[1]
            return all(part in output for part in parts) and output

        return until(text)
