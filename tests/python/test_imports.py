"""The rules for imports in the Python package. They cover imports inside functions too."""

import ast
import graphlib

import pytest

from harness import ROOT

# From the bottom up. A module may import its own entry and earlier ones, and belongs to the longest
# entry that its name starts with. The empty entry is `multiworld/__init__.py`.
LAYERS = [
    *("_errors", "_checks", "_nccl_settings", "_network_settings", "_options", "_notices"),
    *("_signals", "_extras", "_loaded", "_subprocesses", "_threads"),
    *("_build", "_C", "_extension"),
    *("_c10d.private", "_c10d", "_core", "_etcd", "_mesh", "_codec"),
    *("_stored", "_world", "_checkpoint", "_run_ranks", "_cpp", "_aio", "_compat"),
    *("_reporter", "_collector", "metrics"),
    *("_registration", "checkpoint", "testing", "communicator", "manager", ""),
    *("_discovery", "weights"),
    *("serving", "training", "integrations", "_bench", "_launcher", "_cli", "__main__"),
]

# What the applications may use beside the public API. They resolve their settings once, and
# pass them to the worlds that they create.
SHARED = (
    *("_checks", "_options", "_extension", "_c10d.private", "_core.subworlds"),
    *("_codec", "_world.wrap", "_aio.join", "_notices", "_signals", "_core.spares"),
    *("_reporter", "_extras", "_discovery", "_c10d.devices", "_threads"),
    *("_aio.notifier", "_aio.service_channel"),
)


def read_package():
    """The source of each module, by its dotted name."""
    sources = {}
    for path in [*ROOT.glob("multiworld/**/*.py"), ROOT / "multiworld/_C.pyi"]:
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        sources[name.removesuffix(".__init__")] = path.read_text()
    return sources


def imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape these tests"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def import_graph(sources):
    """Maps each module to the modules of the package that it imports."""
    graph = {}
    for module, source in sources.items():
        names = (
            name if name in sources else name.rpartition(".")[0] for name in imported_names(source)
        )
        graph[module] = {name for name in names if name in sources}
    return graph


def is_within(name, entry):
    return f"{name}.".startswith(f"multiworld.{entry}.") if entry else name == "multiworld"


def layer_of(module):
    entries = [entry for entry in LAYERS if is_within(module, entry)]
    assert entries, f"{module} is missing from LAYERS"
    return LAYERS.index(max(entries, key=len))


def upward_imports(graph):
    return [
        (module, imported)
        for module in graph
        for imported in graph[module]
        if layer_of(imported) > layer_of(module)
    ]


def test_there_is_no_import_cycle():
    graphlib.TopologicalSorter(import_graph(read_package())).prepare()


def test_no_module_imports_a_higher_layer():
    assert upward_imports(import_graph(read_package())) == []


@pytest.mark.parametrize(
    "planted",
    [
        "def late():\n    from multiworld._world import World",
        "def late():\n    import multiworld._world",
        "if TYPE_CHECKING:\n    from multiworld import _world",
    ],
)
def test_a_planted_cycle_is_found(planted):
    sources = read_package()
    sources["multiworld._core.registry"] += planted
    graph = import_graph(sources)
    assert upward_imports(graph) == [("multiworld._core.registry", "multiworld._world")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_nothing_imports_the_etcd_store_or_its_client():
    for module, source in read_package().items():
        for name in imported_names(source):
            if is_within(name, "_etcd") or name.startswith(("etcd3gw", "requests")):
                assert is_within(module, "_etcd"), f"{module} imports {name}"


def test_private_names_are_imported_only_where_they_belong():
    for module, source in read_package().items():
        is_application = any(is_within(module, each) for each in ("serving", "training", "weights"))
        for name in imported_names(source):
            if name.startswith("torch.") and "._" in name:
                assert is_within(module, "_c10d.private"), f"{module} imports {name}"
            if name.startswith("multiworld._") and is_application:
                assert any(is_within(name, each) for each in SHARED), f"{module} imports {name}"
            if name.startswith(("multiworld.serving", "multiworld.training", "multiworld.weights")):
                owner = module.replace("multiworld.integrations", "multiworld.training")
                assert is_within(owner, name.split(".")[1]), f"{module} imports {name}"
