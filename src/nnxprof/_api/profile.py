"""Loading a capture, and the public view of its numbers."""

import math
import os
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.paths import ByPath, known_path
from nnxprof.processing.findings.check import Finding
from nnxprof.processing.findings.find import findings
from nnxprof.processing.hardware.chips import Peaks
from nnxprof.processing.loading.capture import Capture, open_capture
from nnxprof.processing.profile.layout import Layout
from nnxprof.processing.profile.modules import Module, module_stats
from nnxprof.processing.profile.ops import Loop, loops
from nnxprof.processing.profile.programs import (
    Compilation,
    compilations,
    compile_time,
    program_runs,
)
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import Collective, collectives
from nnxprof.processing.profile.steps import Step, mean_step
from nnxprof.processing.profile.summary import summary, throughput
from nnxprof.report.data.profile import flat_rows, marked_rows, report_data, scalars
from nnxprof.report.terminal.progress import progress_bar
from nnxprof.report.wording.plans import predicted_for

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from nnxprof._api.programs import Graph, MemoryReport


class Profile:
    """Time, FLOPs and memory by module. `nnxprof.load` and `recording.profile` make one.

        profile.modules["GPT/blocks.0/attn"].total_ms
        print(profile.select(program="eval_step"))

    Times are totals over all steps and devices. Printed, they are for one step on one device.
    """

    def __init__(self, _capture: Capture, _selected: Selected | None = None) -> None:
        self._capture = _capture
        self._data = _capture.profile
        self._selected = _selected or _capture.everything

    @cached_property
    def modules(self) -> Mapping[str, Module]:
        """The rows by path, each followed by its children."""
        return ByPath({row.path: row for row in module_stats(self._selected)})

    @property
    def backend(self) -> str:
        """One of "cpu", "gpu" and "tpu"."""
        return self._data.backend

    @property
    def hosts(self) -> int:
        return summary(self._selected).hosts

    @property
    def devices(self) -> int:
        """How many devices ran anything, on all hosts."""
        return summary(self._selected).devices

    @property
    def steps(self) -> int:
        return summary(self._selected).steps

    @property
    def step(self) -> Step | None:
        """The `wall_ms`, `busy_ms` and `idle_ms` of one step on one device, if any ran."""
        return mean_step(self._selected)

    @property
    def wall_ms(self) -> float:
        """From the first op's start to the last op's end."""
        return summary(self._selected).wall_ms

    @property
    def busy_ms(self) -> float:
        """The time in which a device ran any op. The rows' `self_ms` sum to it."""
        return summary(self._selected).busy_ms

    @property
    def op_ms(self) -> float:
        """The plain sum of the ops' self times, which overlap makes larger than `busy_ms`."""
        return summary(self._selected).op_ms

    @property
    def compile_ms(self) -> float:
        return compile_time(self._selected).compile_ms

    @property
    def compilations(self) -> list[Compilation]:
        """What was compiled during the capture, in order. Their times sum to `compile_ms`."""
        return compilations(self._selected)

    @property
    def coverage(self) -> float | None:
        """The part of `busy_ms` that is not `[unattributed]`."""
        return summary(self._selected).coverage

    @property
    def tokens_per_s(self) -> float | None:
        """Tokens per second, from `recording.step(tokens=)` or a plan's `tokens_per_step=`."""
        return throughput(self._selected).tokens_per_s

    @property
    def examples_per_s(self) -> float | None:
        return throughput(self._selected).examples_per_s

    @property
    def mfu(self) -> float | None:
        """The model's FLOPs as a part of what the devices could do in `step.wall_ms`."""
        return throughput(self._selected).mfu

    @property
    def hfu(self) -> float | None:
        """Hardware FLOPs utilization: like `mfu`, but counting every FLOP that ran."""
        return throughput(self._selected).hfu

    @property
    def mbu(self) -> float | None:
        """The step's uncached bytes as a part of what the memory could move in `step.wall_ms`."""
        return throughput(self._selected).mbu

    @property
    def floor_ms(self) -> float | None:
        """The least `wall_ms` that the devices' peak rates allow. None where those are unknown."""
        return summary(self._selected).floor_ms

    @property
    def predicted(self) -> bool:
        """Whether this is a plan, none of whose times was measured."""
        return self._data.plan is not None

    @property
    def fits(self) -> bool | None:
        """Whether a plan's program fits in what JAX lets it use. None for a measured capture."""
        return self._data.plan.fits if self._data.plan else None

    @property
    def headroom_bytes(self) -> int | None:
        """The bytes that a plan leaves free on each device. Negative if the plan does not fit."""
        return self._data.plan.headroom_bytes if self._data.plan else None

    @property
    def added_remat(self) -> dict[str, str] | None:
        """The policies that `add_remat=` gave a plan's modules. None for a measured capture."""
        return dict(self._data.plan.added_remat) if self._data.plan else None

    @property
    def collectives(self) -> list[Collective]:
        """A row for each collective and module. Most exposed time comes first."""
        return list(collectives(self._selected))

    @property
    def loops(self) -> list[Loop]:
        """Each `while_loop` or `scan` that ran, longest first."""
        return list(loops(self._selected))

    @property
    def programs(self) -> list[str]:
        """The names of the compiled functions that ran, heaviest first."""
        return [name for name, _, _ in program_runs(self._selected)]

    @property
    def warnings(self) -> list[Notice]:
        """The warnings about this capture. Each has a `code` and a `message`."""
        return list(self._data.warnings)

    @property
    def findings(self) -> list[Finding]:
        """Problems, worst first. Each has a `code`, `message`, `at_stake_ms` and `path`."""
        return findings(self._selected)

    def select(
        self,
        *,
        program: str | None = None,
        step: int | None = None,
        phase: str | None = None,
        host: int | str | None = None,
        device: int | str | None = None,
    ) -> "Profile":
        """A part of the capture. Steps count from 0; hosts and devices go by name or number.

        With a program selected, the steps are that program's calls.
        """
        selected = self._selected.select(
            program=program, step=step, phase=phase, host=host, device=device
        )
        return Profile(self._capture, selected)

    def table(
        self,
        *,
        by: str = "path",
        sort: str | None = None,
        top: int | None = None,
        fold: bool = True,
    ) -> list[dict[str, Any]]:
        """Rows with the columns of the CSV report, which print as a table.

            print(profile.table(by="class", sort="self", top=5))

        Args:
            by: "path" or "class". "function" and "source" split each module's self time.
            sort: A column such as "self", "flops" or "memory". The largest comes first.
            top: How many rows to keep. Without `sort`, those with the most self time.
            fold: Whether equal numbered layers are added up, as `blocks.*`.
        """
        from nnxprof.report.tables import Table, laid_out

        layout, in_steps = Layout(by, sort, top, fold), self._selected.in_steps
        rows, text = laid_out(self._capture, self._selected, layout)
        return Table(
            rows,
            text if in_steps is self._selected else laid_out(self._capture, in_steps, layout)[1],
        )

    def ir(self, path: str | None = None) -> str:
        """The HLO that ran for a module, or for all, with each instruction's time and source."""
        from nnxprof.processing.loading.details import listings
        from nnxprof.report.terminal.ir import listings_text

        return listings_text(
            listings(self._capture, self._known(path), self._selected), self._data.plan
        )

    def graph(self, depth: int | None = None, *, ops: str | None = None) -> "Graph":
        """The dataflow of the forward pass, `depth` levels below the root.

        It is that of the selected program in which the modules took most time.
        With `ops`, the path of a module, it is the dataflow between that module's instructions.
        """
        from nnxprof._api.programs import build_graph
        from nnxprof.processing.loading.details import finest_graph, program_to_draw

        path = self._known(ops)
        _, opened = program_to_draw(self._capture, self._selected, path)
        title = predicted_for(self._data.plan) if self._data.plan else None
        finest = finest_graph(opened) if path is None else None
        return build_graph(opened.program, opened.attributor, depth, path, title, finest)

    def _known(self, path: str | None) -> str | None:
        return None if path is None else known_path(path, [row.path for row in self._data.modules])

    def memory(self) -> "MemoryReport":
        """Which modules hold memory at the peak of the selected program, or of the heaviest."""
        from nnxprof._api.programs import MemoryReport
        from nnxprof.processing.loading.details import program_memory

        return MemoryReport(program_memory(self._capture, self._selected))

    def save(self, log_dir: str | os.PathLike[str]) -> str:
        """Adds the whole plan or capture to a logdir, local or a URL, and returns its folder."""
        from nnxprof.capture.recording.folders import copy_capture

        return copy_capture(
            dict.fromkeys(host.file for host in self._data.hosts), os.fspath(log_dir)
        )

    def to_dict(self) -> dict[str, Any]:
        """What `nnxprof report --format json` prints."""
        return report_data(self._selected)

    def scalars(self, depth: int | None = 1) -> dict[str, float]:
        """Numbers for one step on one device, for a logger. Unknown ones are left out.

            wandb.log(profile.scalars())  # {"step/mfu": 0.41, "modules/GPT/head/ms": 1.2, ...}

        Args:
            depth: How many levels of modules below each root. None is all.
        """
        return scalars(self._selected, depth)

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each module and the columns of the CSV report."""
        try:
            import pandas
        except ImportError as error:
            raise NnxprofError("to_dataframe needs pandas: `pip install pandas`.") from error
        return pandas.DataFrame(marked_rows(flat_rows(list(self.modules.values())), self._data))

    def to_html(self) -> str:
        """The dashboard as one page that opens offline. As a notebook cell's value it is shown."""
        from nnxprof.report.dashboard.html import to_html

        return to_html(self._capture, self._selected.selection)

    def __repr__(self) -> str:

        from nnxprof.report.terminal.lines import plain
        from nnxprof.report.terminal.profile import report_lines

        return plain(report_lines(self._selected))


def load(
    path: str | os.PathLike[str],
    *,
    executor: "Executor | None" = None,
    cache: bool = True,
    peak_flops: float | None = None,
    peak_bandwidth: float | None = None,
) -> Profile:
    """Reads a capture.

        nnxprof.load("logs").modules["GPT/blocks.0"].total_ms

    Args:
        path: A logdir (its newest capture), a capture's folder or an xplane file; local or a URL.
        executor: Analyses the hosts' files. Without one, large captures use a process pool.
        cache: Whether to use and fill the cache in the user's cache folder.
        peak_flops: One device's peak FLOP/s, where the trace does not tell.
        peak_bandwidth: One device's memory bandwidth in bytes a second, likewise.
    """
    return Profile(load_capture(path, executor, cache, peak_flops, peak_bandwidth))


def load_capture(
    path: str | os.PathLike[str],
    executor: "Executor | None" = None,
    cache: bool = True,
    peak_flops: float | None = None,
    peak_bandwidth: float | None = None,
) -> Capture:
    """Like `load`, but return the internal `Capture`, which the commands use."""
    for name, rate in (("FLOP/s", peak_flops), ("bandwidth", peak_bandwidth)):
        if rate is not None and not (isinstance(rate, int | float) and 1 <= rate < math.inf):
            raise NnxprofError(f"The peak {name} is {rate!r}. Give a number such as 312e12.")
    with progress_bar("Reading the capture") as progress:
        peaks = Peaks(peak_flops, peak_bandwidth)
        return open_capture(
            path, executor=executor, use_disk_cache=cache, progress=progress, peaks=peaks
        )
