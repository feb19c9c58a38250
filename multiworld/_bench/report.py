"""Presents the results as a table, a JSON file and a plot."""

import argparse
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

import multiworld as mw
from multiworld._bench import mpi
from multiworld._bench.arguments import format_size
from multiworld._bench.cases import Case

_FORMAT = 1
# Tells the ranks that stderr ends at a terminal, which mpiexec's pipes would hide from them.
SHOW_PROGRESS = "_MULTIWORLD_BENCH_WATCHED"


def check_plot(path: Path) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    kinds = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds:
        raise ValueError(f"--plot needs a name that ends in one of .{', .'.join(sorted(kinds))}")


class Report:
    def __init__(self, arguments: argparse.Namespace, ranks: int) -> None:
        self._arguments = arguments
        self._rows: list[dict[str, Any]] = []
        self._setup = {
            "ranks": ranks,
            **{key: getattr(arguments, key) for key in ("dtype", "device", "transport")},
            "multiworld": mw.__version__,
            "torch": str(torch.__version__),
            "processor": torch.cuda.get_device_name()
            if arguments.device == "cuda"
            else _cpu_model(),
            "cores": len(os.sched_getaffinity(0)),
            "buffers": "fresh" if arguments.fresh else "unchanged",
        }
        if "mpi" in arguments.rivals:
            self._setup["mpi"] = mpi.describe_library()
        print("#", ", ".join(f"{key} {value}" for key, value in self._setup.items()))
        print("# time in us, busbw in GB/s, ratio = that backend's time / multiworld's")
        rivals = arguments.rivals
        print(f"{'':<27}{'multiworld':>19}" + "".join(f"{name:>27}" for name in rivals))
        pair = f"{'time':>11}{'busbw':>8}"
        print(f"{'operation':<17}{'size':>10}{pair}" + f"{pair}{'ratio':>8}" * len(rivals))

    def show_progress(self, case: Case) -> None:
        if sys.stderr.isatty() or SHOW_PROGRESS in os.environ:
            total = len(self._arguments.operations) * len(self._arguments.sizes)
            progress = f"[{len(self._rows) + 1}/{total}] {case.operation} {format_size(case.size)}"
            print(f"{progress:<40}", end="\r", file=sys.stderr, flush=True)

    def add(self, case: Case, times: dict[str, float]) -> None:
        row = {"operation": case.operation, "bytes": case.size, "bus_bytes": case.bus_bytes}
        self._rows.append({**row, "seconds": times})
        line = f"{case.operation:<17}{format_size(case.size):>10}"
        for name in ("multiworld", *self._arguments.rivals):
            if (seconds := times.get(name)) is None:
                line += f"{'-':>11}{'-':>8}{'-':>8}"
                continue
            bandwidth = "-" if name == "fake" else f"{case.bus_bytes / seconds / 1e9:.2f}"
            line += f"{seconds * 1e6:>11.2f}{bandwidth:>8}"
            line += "" if name == "multiworld" else f"{seconds / times['multiworld']:>8.2f}"
        print(line, flush=True)

    def finish(self) -> None:
        if self._arguments.json:
            everything = {"format": _FORMAT, **self._setup, "rows": self._rows}
            self._arguments.json.write_text(json.dumps(everything, indent=1) + "\n")
        if self._arguments.plot:
            self._draw(self._arguments.plot)

    def _draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        operations = self._arguments.operations
        figure = Figure(figsize=(4.5 * len(operations), 3.6), layout="constrained")
        panels = figure.subplots(1, len(operations), sharey=True, squeeze=False)[0]
        for panel, operation in zip(panels, operations, strict=True):
            rows = [row for row in self._rows if row["operation"] == operation]
            rows.sort(key=lambda row: row["bytes"])
            sizes = [row["bytes"] for row in rows]
            for name in rows[0]["seconds"]:
                times = [row["seconds"][name] * 1e6 for row in rows]
                panel.loglog(sizes, times, ":" if name == "fake" else "o-", label=name)
            panel.set_xticks(sizes, [format_size(size) for size in sizes], fontsize=8, rotation=45)
            panel.set_title(f"{operation}, {self._setup['ranks']} ranks")
            panel.minorticks_off()
            panel.grid(alpha=0.3)
        panels[0].set_ylabel("microseconds per call")
        panels[0].legend()
        figure.savefig(path)


def _cpu_model() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
