import pytest

from vllm_ssd.config.options import Options


def test_defaults():
    assert Options.parse(None) == Options.parse({}) == Options()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("draft_device", v) for v in ("cuda:1", "cpu", "cpu:2-3", "cpu:0,4-5")],
        *[("budget", v) for v in ("auto", 1, 256)],
        *[("timeout_ms", v) for v in ("auto", 0.5, 2000)],
        *[("draft_threshold", v) for v in ("auto", 0, 0.4, 1)],
        *[("overlap", v) for v in ("auto", True, False)],
        ("staged", True),
        ("borrow_cores", False),
        ("accept_top_k", 3),
    ],
)
def test_good_values(key, value):
    assert getattr(Options.parse({key: value}), key) == value


def test_numbers_and_switches_may_be_text():
    given = {"budget": "16", "timeout_ms": "2.5", "staged": "false", "overlap": "True"}
    expected = Options(budget=16, timeout_ms=2.5, staged=False, overlap=True)
    assert repr(Options.parse(given)) == repr(expected)


@pytest.mark.parametrize(
    ("key", "value", "allows"),
    [
        *[("draft_device", v, "cuda:N") for v in ("gpu", "cuda", "cpu:3-1", "cpu:", 0)],
        *[("draft_device", v, "tcp://") for v in ("tcp://host", "host:1", [])],
        *[("budget", v, "1 to 256") for v in (0, 257, 1.5, "8x", True, None, [])],
        *[
            ("timeout_ms", v, "above 0")
            for v in (0, -1, float("nan"), "inf", True, 1e99)
        ],
        *[("saguaro_c", v, "0 to 1") for v in (-0.1, 1.5, "auto", True)],
        *[("draft_threshold", v, "0 to 1") for v in (-1, 2, "nan")],
        *[("staged", v, "true or false") for v in (2, "on", "auto")],
        *[("accept_top_k", v, "integer from 1") for v in (0, 2.5, True, 2**63)],
        ("borrow_cores", "", "true or false"),
        ("overlap", None, "true or false"),
        ("shape", "Tree", "'tree' or 'chain'"),
        ("fallback", "pray", "'wait'"),
        ("fan_out", ["best_first"], "'best_first'"),
    ],
)
def test_bad_values_name_the_key_and_what_it_allows(key, value, allows):
    with pytest.raises(ValueError, match=f"'{key}'.* must be .*{allows}"):
        Options.parse({key: value})


def test_an_unknown_key_lists_the_keys():
    with pytest.raises(ValueError, match=r"no key 'buget'.*budget"):
        Options.parse({"buget": 4})


@pytest.mark.parametrize(
    ("given", "needs"),
    [
        ({"saguaro_c": 0.5}, "ratio"),
        ({"accept_top_k": 2, "verify": "ratio"}, "coupled"),
    ],
)
def test_combinations_that_make_no_sense(given, needs):
    with pytest.raises(ValueError, match=f"needs 'verify': '{needs}'"):
        Options.parse(given)


def test_a_fixed_fallback_needs_overlap():
    with pytest.raises(ValueError, match="false only with 'fallback': 'auto'"):
        Options.parse({"overlap": False, "fallback": "skip"})


@pytest.mark.parametrize(
    "given", [{"verify": "ratio"}, {"accept_top_k": 2}, {"fan_out": "uniform"}], ids=str
)
def test_methods_for_chains_get_chains_and_refuse_trees(given):
    assert Options.parse(given).needs_chains
    with pytest.raises(
        ValueError, match=f"cannot be 'tree' with '{next(iter(given))}'"
    ):
        Options.parse(given | {"shape": "tree"})


def test_a_fixed_fallback_has_trees_only_if_they_are_asked_for():
    assert Options(fallback="wait").needs_chains
    assert not Options(fallback="wait", shape="tree").needs_chains


@pytest.mark.parametrize(
    "given",
    ["tcp://gpu-9-2:1, tcp://[::1]:2", ["tcp://gpu-9-2:1", "tcp://[::1]:2"] * 2],
)
def test_several_drafters(given):
    options = Options.parse({"draft_device": given})
    assert options.addresses == ("tcp://gpu-9-2:1", "tcp://[::1]:2")
