"""The file of results. Each run appends lines of the form `kind: test: detail`."""

FILE = "results.txt"


def append(folder, kind, *parts):
    with (folder / FILE).open("a") as file:
        print(kind, *parts, sep=": ", file=file)


def failed(folder):
    """The tests that did not pass in their last run. A killed test has only a "started" line."""
    names = set()
    for line in (folder / FILE).read_text().splitlines():
        kind, name, *_ = [*line.split(": "), ""]
        if kind in ("started", "FAILED"):
            names.add(name)
        elif kind in ("passed", "skipped"):
            names.discard(name)
    return names
