"""The manual's links, commands and names are real, and its reference is complete."""

import re
import shlex

import griffe
import pytest

from multiworld._cli import make_parser

from docs.manual import FENCED, PAGES, blocks
from harness import ROOT

SURFACE = (ROOT / "tests/python/surface.txt").read_text()

every_page = pytest.mark.parametrize("page", PAGES)


def prose(page):
    return FENCED.sub("", PAGES[page].read_text())


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def anchors(page):
    titles = (re.sub(r"\]\(.*?\)", "", title) for title in re.findall(r"(?m)^#+ (.*)", prose(page)))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / (file or page)
        assert target.exists(), link
        assert not anchor or anchor in anchors(target.name), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/(.*?)\)", prose("README.md").partition("## Documentation")[2])
    assert {"README.md", *listed} == PAGES.keys()


@every_page
def test_files_and_targets_exist(page):
    code = "\n".join(spans(page) + blocks(page, "sh"))
    for path in re.findall(
        r"(?<![\w/])(?:benchmarks|csrc|examples|tests|third_party|\.ci)/[\w/.-]*", code
    ):
        assert (ROOT / path).exists(), path
    for target in re.findall(r"(?m)^make ([a-z-]+)", code):
        assert re.search(f"(?m)^{target}:", (ROOT / "Makefile").read_text()), target


@every_page
def test_commands_parse(page, monkeypatch):
    monkeypatch.setattr("multiworld._bench.arguments._mpi_prefix", str)  # It reads the folder.
    for command in re.findall(r"(?m)^multiworld (.*)", "".join(blocks(page, "sh"))):
        make_parser().parse_args(shlex.split(command, comments=True))


def test_the_cpp_sample_is_part_of_the_example():
    (sample,) = [code for page in PAGES for code in blocks(page, "cpp")]
    example = (ROOT / "examples/cpp_extension/mean.cc").read_text()
    assert all(paragraph in example for paragraph in sample.split("\n\n"))


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    table = prose("troubleshooting.md").partition("| `JoinError` says")[2].partition("\n\n")[0]
    quotes = re.findall(r"`(.*?)`", " ".join(re.findall(r"(?m)^\|(.*?)\|", table)))
    source = "".join(path.read_text() for path in ROOT.glob("csrc/**/*.cc"))
    assert len(quotes) > 5
    assert [quote for quote in quotes if quote not in source] == []


def public_paths():
    lines = re.findall(r"(?m)^(?:async )?multiworld\.([\w.]+)", SURFACE)
    return [path for path in lines if "__" not in path]


def test_the_reference_shows_a_docstring_for_every_public_name():
    """Griffe is what mkdocstrings reads the source with."""
    package = griffe.load("multiworld", search_paths=[ROOT], allow_inspection=False)
    reference = prose("api.md")
    assert len(public_paths()) > 100
    undocumented = []
    for path in public_paths():
        owner_path, _, name = path.rpartition(".")
        owner = package[owner_path] if owner_path else package
        member = owner.all_members[name]
        if owner.is_module:
            assert f"`multiworld.{path}`" in reference or f"::: multiworld.{path}\n" in reference
        is_field = member.is_attribute and "property" not in member.labels
        if not (owner if is_field else member).docstring:
            undocumented.append(path)
    assert undocumented == []


def test_the_manual_names_every_command_variable_and_cpp_name():
    words = set(re.findall(r"[\w/.-]*\w", " ".join(spans("api.md") + spans("configuration.md"))))
    words |= set(spans("running.md"))
    for line in SURFACE.splitlines():
        if line.startswith("$ multiworld bench"):
            wanted = ["bench"]  # Its --help explains the flags.
        elif line.startswith(("$", "#include")):
            wanted = re.findall(r"[\w/.-]*\w", line.removeprefix("#include").removesuffix("SCRIPT"))
        else:
            wanted = re.findall(r"^(?:virtual|inline) .*?(\w+)\(", line)
        assert words.issuperset(wanted), line
