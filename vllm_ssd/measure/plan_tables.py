"""A plan's projections as tables for a terminal."""

from typing import Any

from rich.console import Console
from rich.table import Table

from vllm_ssd.measure.contenders import HARDWARE
from vllm_ssd.measure.projection import Projection
from vllm_ssd.measure.report import make_table

Row = dict[str, Any]


def show_setting(
    console: Console, hardware: str, projection: Projection, rows: list[Row]
) -> None:
    console.print(f"With {HARDWARE[hardware]}\n")
    if len(projection.lengths) * len(projection.budgets) > 1:
        console.print(_by_config(projection, rows[0]["concurrency"]))
    console.print(_by_load(rows))
    costs = projection.projector.costs
    passes = (1000 * one(1) for one in (costs.step, costs.our_pass, costs.stock_pass))
    console.print(
        "A pass of one row takes the target {:.1f} ms, our drafter {:.1f} ms and "
        "stock's draft {:.1f} ms. Prompts are not counted.\n".format(*passes)
    )


def show_fleets(console: Console, projection: Projection, fleets: list[Row]) -> None:
    device = "GPU" if projection.projector.costs.gpus else "device"
    table = make_table(
        f"Projected tokens a second with one drafter, {fleets[0]['concurrency']} at "
        "once on each replica (? is past the timed passes)",
        *("replicas", "a replica", "of a drafter each", f"a {device}"),
        f"stock, a {device}",
    )
    for fleet in fleets:
        table.add_row(
            str(fleet["replicas"]) + " ?" * (not fleet["is_timed"]),
            f"{fleet['tokens_per_second']:.1f}",
            f"{fleet['of_a_drafter_each']:.0%}",
            *(f"{fleet[name]:.1f}" for name in ("per_device", "stock_per_device")),
        )
    console.print(table)


def _by_config(projection: Projection, load: int) -> Table:
    table = make_table(
        f"Projected tokens a second for ssd (hit rate), {load} at once",
        *("K", "tokens a round"),
        *(f"budget {budget or 'auto'}" for budget in projection.budgets),
    )
    for k in projection.lengths:
        speeds = [projection.projector.ssd(load, k, b, 1) for b in projection.budgets]
        cells = (f"{load * one.each:.1f} ({one.hit_rate:.2f})" for one in speeds)
        table.add_row(str(k), f"{speeds[0].tokens:.2f}", *cells)
    return table


def _by_load(rows: list[Row]) -> Table:
    others = {"replica": "without ssd, on\nas many GPUs", "baseline": "baseline"}
    shown = [n for n in others if any(n in row["tokens_per_second"] for row in rows)]
    table = make_table(
        "Projected tokens a second, of all requests",
        *("at once", "plain", "stock", "ssd", "ssd over\nstock", "stock's\nbest"),
        *("ssd's K,\nbudget", "waits after\na miss", *map(others.__getitem__, shown)),
        "fastest",
    )
    for row in rows:
        speeds, stock = row["tokens_per_second"], row["stock"]
        table.add_row(
            str(row["concurrency"]),
            *(f"{speeds[name]:.1f}" for name in ("plain", "stock", "ssd")),
            f"{speeds['ssd'] / speeds['stock']:.2f}x",
            f"{stock['method']} K={stock['num_speculative_tokens']}",
            f"{row['num_speculative_tokens']}, {row['budget']}",
            "yes" if row["a_miss_waits"] else "no",
            *(f"{speeds[name]:.1f}" if name in speeds else "-" for name in shown),
            "a replica" if row["fastest"] == "replica" else row["fastest"] or "?",
        )
    return table
