import pytest

from vllm_ssd.config.placement import Host, Placement, place


def test_cores_are_split():
    assert place("auto", Host([0, 1])) == Placement(
        cores=(1,), target_cores=(0,), target_threads=1
    )
    assert place("cpu", Host(range(8))).cores == (6, 7)
    assert place("cpu:0,2-3", Host(range(5))).target_cores == (1, 4)


def test_one_core_is_shared():
    assert place("auto", Host([3])) == Placement(cores=(3,))


@pytest.mark.parametrize(
    ("quota", "replicas", "threads"),
    [
        (4, 1, (1, 3)),
        (16, 1, (4, 12)),
        (2.5, 1, (1, 1)),
        (8, 2, (1, 3)),
        (99, 1, (16, 48)),
    ],
)
def test_threads_keep_within_a_containers_quota(quota, replicas, threads):
    where = place("auto", Host(range(64), replicas=replicas, cpu_quota=quota))
    assert (where.threads, where.target_threads) == threads
    assert where.target_cores and not set(where.cores) & set(where.target_cores)


@pytest.mark.parametrize("quota", [0.5, 1.5])
def test_a_quota_of_one_core_is_shared(quota):
    where = place("auto", Host(range(64), cpu_quota=quota))
    assert (where.threads, where.target_cores) == (1, ())


def test_replicas_get_their_own_cores():
    first, second = (
        place("auto", Host(range(4), replica=n, replicas=2)) for n in (0, 1)
    )
    assert (first.target_cores, first.cores) == ((0,), (1,))
    assert (second.target_cores, second.cores) == ((2,), (3,))


def test_replicas_never_share_a_drafter_gpu_unasked():
    placements = [
        place("auto", Host([0], 5, [0, 1, 2], [3, 4], own_gpu=n, replica=n, replicas=3))
        for n in range(3)
    ]
    assert [(p.gpu, p.shares_gpu) for p in placements] == [
        (3, False),
        (4, False),
        (2, True),
    ]


def test_drafters_told_to_share_a_gpu_each_take_a_share():
    assert place("cuda:2", Host([0], 3, [0, 1], [2], replicas=2)).shares_gpu
    assert not place("cuda:2", Host([0], 3, [0], [1, 2])).shares_gpu


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("auto", [(5, 0, 2), (6, 1, 1), (5, 0, 0), (6, 1, 0), (5, 0, 0)]),
        ("cuda:6", [(6, 0, 4), *[(6, 0, 0)] * 4]),
    ],
)
def test_sibling_replicas_share_drafters_when_gpus_are_few(device, expected):
    placements = [
        place(device, Host([0], 7, range(5), [5, 6], n, n, 5, are_siblings=True))
        for n in range(5)
    ]
    assert [(p.gpu, p.host_replica, p.guests) for p in placements] == expected
    assert not any(p.shares_gpu for p in placements)


def test_a_cpu_drafter_leaves_a_gpu_target_alone():
    assert place("cpu", Host(range(4), 1, [0])) == Placement(cores=(2, 3), threads=2)


@pytest.mark.parametrize(
    ("device", "host", "message"),
    [
        ("cuda:0", Host([0]), "sees 0 GPU"),
        ("cuda:2", Host([0], 2, [0]), "sees 2 GPU"),
        ("cpu:1-2", Host([0, 1]), r"only \[0, 1\]"),
    ],
)
def test_a_device_that_is_not_there(device, host, message):
    with pytest.raises(ValueError, match=f"draft_device.*{message}"):
        place(device, host)
