"""A bench's figures, ratios, files and plots, from made-up timings."""

import json
import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import pytest
from support.commands import run as command

from vllm_ssd.measure import plots, report, results, saved
from vllm_ssd.measure.records import Answer, Machine

# Written by the release that had this format, from made-up timings.
FORMAT_1 = Path(__file__).parent / "data" / "bench-format-1.json"
SETTINGS = {"model": "a/target", "draft": "a/draft", "max_tokens": 11}


def timed(label, *decoding, prompt=1, devices=1, flops=10, counters=(), **fields):
    """A run whose repeats each decode ten tokens in so many seconds. One time stands
    for two equal repeats."""
    method, machine = label.split()[0], Machine("GPU", devices, flops, 0)
    repeats = []
    for seconds in decoding * 2 if len(decoding) == 1 else decoding:
        counted = Counter(seconds=prompt + seconds, decode_seconds=seconds)
        counted.update(decode_tokens=10, **dict(counters))
        answers = [Answer(0, [1] * 11, [prompt, prompt + seconds])]
        repeats.append(results.figures(answers, counted, 0, machine, None))
    config = None if method == "plain" else {"method": method}
    fields = {
        "speculative_config": config,
        "concurrency": 1,
        "temperature": 0.0,
    } | fields
    fields = {"prompts": "set", "prompts_digest": "d"} | fields
    return results.Run(
        method, label, device="GPU", devices=devices, repeats=repeats, **fields
    )


def of(*runs, **settings):
    return saved.Results.of_this_machine(SETTINGS | settings, list(runs))


def shown(capsys, *runs):
    report.show(of(*runs))
    return capsys.readouterr().out


def test_figures():
    answers = [Answer(0, [1] * 7, [0.1, 0.3, 0.5]), Answer(1, [2] * 5, [0.3, 0.5, 0.9])]
    counters = Counter(seconds=2, verified_drafts=12, decode_tokens=8, decode_seconds=1)
    machine, plain = Machine("GPU", 2, 100, 10), {0: [1] * 7, 1: [3] * 5}
    stock = results.figures(answers, counters, 50, machine, plain)
    assert stock["tokens_per_second_per_device"] == 3 and stock["same_as_plain"] == 1
    assert stock["decode_tokens_per_second"] == 8 and stock["target_cores_used"] is None
    assert stock["tokens_per_round"] == 2.5 and stock["hit_rate"] is None
    assert stock["ttft_ms_median"] == stock["itl_ms_median"] == pytest.approx(200)
    assert stock["flops_per_token"] == (16 * 100 + 28 * 10) / 10
    assert stock["flops_per_token_with_prompt"] == (66 * 100 + 78 * 10) / 12
    counters.update(ssd_drafter_tokens=150, ssd_hits=3, ssd_lookups=4)
    ours = results.figures(answers, counters, 50, machine, None)
    assert ours["flops_per_token"] == (16 * 100 + 100 * 10) / 10
    assert ours["drafter_tokens_per_token"] == 10
    assert ours["hit_rate"] == 0.75 and ours["same_as_plain"] is None


def test_ssd_gives_its_own_estimate_and_advice(capsys):
    counted = {"ssd_steps": 99, "ssd_plain_seconds": 9, "ssd_step_seconds": 10}
    counted["ssd_wait_seconds"] = 4
    said = shown(capsys, timed("plain", 9), timed("ssd", 10, counters=counted))
    assert "ssd estimated its own decoding at 0.90x plain." in said
    assert "SSD is not paying: the target spends its gain waiting" in said


def test_stock_is_the_best_of_vllms_methods_for_each_timing(capsys):
    said = shown(
        capsys,
        timed("plain", 8),
        timed("draft_model K=2", 4),
        timed("draft_model K=4", 2, 3, 9, prompt=3),
        timed("suffix K=8", 3.5),
        timed("ssd K=5", 2, devices=2, flops=40),
    )
    sentences = [line for line in said.splitlines() if ": ssd K=5 " in line]
    assert [re.sub(r"from \S+ to \S+; ", "", line) for line in sentences] == [
        "Decoding: ssd K=5 ties stock, draft_model K=4 "
        "(1.50x, 0.75x per device, 0.25x per FLOP).",
        "Decoding: ssd K=5 is 4.00x plain (2.00x per device, 0.25x per FLOP).",
        "With the prompt: ssd K=5 is 1.50x stock, suffix K=8 "
        "(0.75x per device, 0.25x per FLOP).",
        "With the prompt: ssd K=5 is 3.00x plain (1.50x per device, 0.25x per FLOP).",
    ]
    assert "* draft_model K=4" in said and "* draft_model K=2" not in said


def test_a_lossy_ssd_is_neither_ours_nor_stock(capsys):
    lossy = timed("ssd lossy", 1)
    lossy.method = "ssd (lossy)"
    said = shown(capsys, timed("suffix", 4), timed("ssd K=5", 2), lossy)
    assert "Decoding: ssd K=5 is 2.00x stock, suffix" in said


def test_each_setting_has_its_own_ratio(capsys):
    equal, own = shown(
        capsys,
        timed("suffix", 6, hardware=["equal", "own"]),
        timed("ssd", 3, devices=2, hardware=["own"]),
        timed("ssd", 4, hardware=["equal"], shares_gpu=True),
    ).split("the drafter on its own hardware", 1)
    assert "had no GPU" not in own
    assert "equal hardware" in equal and "Decoding: ssd is 1.50x" in equal
    assert "ssd is 2.00x stock, suffix (from 2.00x to 2.00x; 1.00x per device" in own


def test_notes_and_text_that_looks_like_markup(capsys):
    failed = results.Run("eagle", "[bold]x", {}, 1, 0.0, error="[/red] :cat:")
    kept, strayed = (
        timed(label, 1, target_cores=1, counters={"target_cpu_seconds": seconds})
        for label, seconds in (("ssd kept", 2), ("ssd strayed", 3))
    )
    said = shown(capsys, kept, strayed, timed("ssd shared", 1, shares_gpu=True), failed)
    assert "strayed did not keep its target to 1 core(s): it used 1.50" in said
    assert "shared had no GPU" in said
    assert "kept did not" not in said and "kept had no" not in said
    assert "[bold]x failed: [/red] :cat:" in said


def save(folder, *all_results):
    paths = [folder / f"{number}.json" for number in range(len(all_results))]
    for path, one in zip(paths, all_results, strict=True):
        one.save(path)
    return paths


def test_report_joins_an_interrupted_run_and_its_sequel(tmp_path, capsys):
    failed = timed("ssd", devices=0, error="killed")
    first = of(timed("suffix", 3.9, 4), failed)
    second = of(timed("suffix", 4.1), timed("ssd", 1))
    paths = save(tmp_path, first, second)
    code, said = command(capsys, "report", *paths, paths[0])
    assert code == 0 and "Decoding: ssd is 4.05x stock" in said and "failed" not in said
    (merged,) = saved.merge(map(saved.load, [*paths, *paths]))
    assert [len(run.repeats) for run in merged.runs] == [4, 2]


@pytest.mark.parametrize(
    "other",
    [
        of(timed("ssd", 1), model="b/target"),
        of(timed("ssd", 1), max_tokens=12),
        of(timed("ssd", 1, prompts_digest="of other prompts with the same name")),
        of(timed("ssd", 1, concurrency=4)),
    ],
)
def test_runs_that_cannot_be_compared_get_no_ratio(tmp_path, capsys, other):
    paths = save(tmp_path, of(timed("suffix", 2)), other)
    code, said = command(capsys, "report", *paths)
    assert (
        code == 0 and "* suffix" in said and "* ssd" in said and "x stock" not in said
    )


def test_format_1_opens_whole(tmp_path, capsys):
    old, new = json.loads(FORMAT_1.read_text()), asdict(saved.load(FORMAT_1))
    assert all(new[key] == old[key] for key in ("hardware", "versions", "settings"))
    for was, now in zip(old["runs"], new["runs"], strict=True):
        for before, after in zip(was.pop("repeats"), now["repeats"], strict=True):
            assert before.items() <= after.items()
        assert was.items() <= now.items()
    code, said = command(capsys, "report", FORMAT_1, "--plot", tmp_path / "a.png")
    assert code == 0 and "on its own hardware" in said and "equal hardware" not in said
    assert re.search(r"Decoding: ssd K=3 .*2\.00x.* 1\.00x per device", said)
    assert re.search(r"With the prompt: ssd K=3 .*1\.50x", said)
    assert "eagle K=3 failed: no weights" in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_that_an_editor_has_saved(tmp_path, encoding):
    (path := tmp_path / "a").write_text(FORMAT_1.read_text(), encoding, newline="\r\n")
    assert saved.load(path) == saved.load(FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 3', "format is 3"),
        ('"runs": [', '"runs": [[', "line"),
        ('"concurrency": 1', '"concurrency": "one"', "runs[0].concurrency"),
        ('"tokens": 11', '"tokens": NaN', "plain has tokens = nan"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, capsys, old, new, cause):
    (path := tmp_path / "a.json").write_text(FORMAT_1.read_text().replace(old, new))
    code, said = command(capsys, "report", FORMAT_1, path)
    assert code == 1 and str(path) in said and cause in said


def test_a_file_past_the_limit(capsys):
    code, said = command(capsys, "report", "/dev/zero")
    assert code == 1 and "over 64 MiB" in said


def panels(*runs):
    (part,) = plots.make_figure([of(*runs)]).subfigs
    assert part.get_suptitle() == "a/target drafted by a/draft\non 1 x GPU"
    assert all(axes.has_data() for axes in part.axes)
    return [axes.get_title() for axes in part.axes]


def test_a_plot_names_its_models_and_hardware_and_has_no_empty_panel():
    assert panels(timed("plain", 2), timed("ssd", 1)) == ["set, equal hardware"]
    budgets = [
        timed(
            f"ssd budget={n}",
            1,
            speculative_config={"speculator_options": {"budget": n}},
            counters={"ssd_hits": n, "ssd_lookups": 9},
        )
        for n in (2, 8)
    ]
    others = timed("ssd", 2, concurrency=4), timed("ssd", 2, hardware=["own"])
    assert panels(*budgets, *others) == [
        "set, equal hardware",
        "By load: set, equal hardware",
        "Hit rate: set, equal hardware",
        "set, the drafter on its own hardware",
    ]
