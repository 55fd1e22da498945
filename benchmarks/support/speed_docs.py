"""Writes the results of speed.py to the docs: two tables, a chart, and the README's summary table."""

import statistics

from matplotlib.figure import Figure

from benchmarks.support.generators import GENERATOR_SPECS, REFERENCE_WIDTHS
from benchmarks.support.markdown import format_table, read_table_rows, write_block
from tests.support.paths import ROOT

PAGE = "docs/benchmarks.md"


def format_rate(rate):
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def merge_openvino_routes(routes):
    """Return `routes` with one OpenVINO entry: the fastest precision that is within one grey level, if any is."""
    variants = [route for route in routes if "OpenVINO" in route["route"]]
    best = max(variants, key=lambda route: (route["error"] <= 1, route["rate"])) | {"route": "OpenVINO"}
    return [best if route is variants[0] else route for route in routes if route not in variants[1:]]


def format_cell(route):
    return format_rate(route["rate"]) + (f" (error {route['error']})" if route["error"] > 1 else "")


def update_table(workload, results):
    """Replace the rows of the generators in `results`, keep the others, and return all rows by generator."""
    rows_by_name = {row[0]: row for row in read_table_rows(PAGE, workload)}
    for result in results:
        if result["workload"] == workload:
            name, routes = result["generator"], merge_openvino_routes(result["routes"])
            rows_by_name[name] = [name, *map(format_cell, routes), f"**{result['ratio']:.2f}x**"]
    rows = {name: rows_by_name[name] for name in GENERATOR_SPECS if name in rows_by_name}
    route_names = [route["route"].removeprefix("plain export, ") for route in routes]
    write_block(PAGE, workload, format_table(["Generator", *route_names, "Speedup"], rows.values()))
    return rows


def parse_speedup(row):
    return float(row[-1].strip("*x"))


def write_chart(throughput_rows, single_image_rows):
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes, positions = figure.subplots(), range(len(throughput_rows))
    for offset, rows, label, color in (
        (-0.2, throughput_rows, "Throughput", "#1d5fd1"),
        (0.2, single_image_rows, "One image, --single", "#a9bfe6"),
    ):
        bars = axes.barh(
            [position + offset for position in positions],
            [*map(parse_speedup, rows.values())],
            0.4,
            label=label,
            color=color,
        )
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.set(yticks=positions, yticklabels=list(throughput_rows), xlabel="cgan's speed over the fastest peer's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    figure.savefig(ROOT / "docs/speed.png", dpi=110)


def write_results(results, machine):
    write_block(PAGE, "machine", machine)
    throughput_rows, single_image_rows = (update_table(workload, results) for workload in ("throughput", "one image"))
    write_chart(throughput_rows, single_image_rows)
    rows = [
        [name, row[-2], f"{parse_speedup(row):.2f}x"]
        for name, row in throughput_rows.items()
        if name in REFERENCE_WIDTHS
    ]
    other_speedups = [parse_speedup(row) for name, row in throughput_rows.items() if name not in REFERENCE_WIDTHS]
    mean_speedup = statistics.geometric_mean(other_speedups)
    summary = f"{min(other_speedups):.2f}x to {max(other_speedups):.2f}x; geometric mean {mean_speedup:.2f}x"
    rows.append([f"{len(other_speedups)} others, from DCGAN to BigGAN and pix2pix", "", summary])
    write_block(
        "README.md", "speed", format_table(["Generator", "Images per second", "Speedup over the fastest peer"], rows)
    )
