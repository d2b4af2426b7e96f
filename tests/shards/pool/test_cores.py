import random

import pytest

from shards.pool import cores
from shards.pool.cores import Block, Core
from tokenlane import SetupError


def machine(root, nodes=1, per_node=4, smt=1, files=None):
    """Write the kernel's files for a machine whose SMT siblings are numbered far apart, as on x86."""
    physical = nodes * per_node
    for cpu in range(physical * smt):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / "topology").mkdir(parents=True)
        siblings = range(cpu % physical, physical * smt, physical)
        (folder / "topology/thread_siblings_list").write_text(",".join(map(str, siblings)) + "\n")
        (folder / f"node{cpu % physical // per_node}").mkdir()
    for name, text in (files or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return cores.topology(range(physical * smt), root)


def test_cpu_lists():
    assert cores.parse_cpus("8, 0-3,2\n") == [0, 1, 2, 3, 8]
    for bad in ("", "3-1", "a", "1,,2", "-1", "0-99999999"):
        with pytest.raises(SetupError, match="like 0-3,8"):
            cores.parse_cpus(bad)


def test_a_cpu_that_the_machine_lacks_is_refused():
    for bad in ("99999", (), (-1,)):
        with pytest.raises(SetupError, match="lacks"):
            cores.usable(bad)


@pytest.mark.parametrize("size", [1, 2, 8])
def test_64_cpus_under_a_quota_of_two_use_two_cores(tmp_path, size):
    found = machine(tmp_path, per_node=64, files={"sys/fs/cgroup/cpu.max": "200000 100000"})
    blocks = cores.divide(found, size, cores.quota(tmp_path), None)
    assert sum(block.threads for block in blocks) == len({cpu for block in blocks for cpu in block.cpus}) == 2


V1 = "sys/fs/cgroup/cpu,cpuacct"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, None),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        (
            {
                "proc/self/cgroup": "0::/pod/box",
                "sys/fs/cgroup/pod/cpu.max": "300000 100000",
                "sys/fs/cgroup/pod/box/cpu.max": "800000 100000",
            },
            3,
        ),
        *(
            (
                {
                    "proc/self/cgroup": f"5:cpuset:/other\n4:{controllers}:/docker/box",
                    f"{V1}/cpu.cfs_quota_us": share,
                    f"{V1}/cpu.cfs_period_us": "100000",
                },
                expected,
            )
            for share, expected in (("400000", 4), ("-1", None))
            for controllers in ("cpu,cpuacct", "cpuacct,cpu")  # CentOS 7 names them in another order than its folder
        ),
    ],
)
def test_the_quota_is_the_least_of_a_cgroup_and_its_parents(tmp_path, files, expected):
    machine(tmp_path, files=files)
    assert cores.quota(tmp_path) == expected


def test_blocks_keep_siblings_together_and_nodes_apart(tmp_path):
    assert cores.divide(machine(tmp_path, nodes=2, per_node=3, smt=2), 2, None, None) == [
        Block((0, 1, 6, 7), 2),
        Block((3, 4, 9, 10), 2),
        Block((2, 8), 1),
        Block((5, 11), 1),
    ]
    assert cores.topology([0, 1, 7], tmp_path) == [Core(0, (0,)), Core(0, (1, 7))]


def test_without_a_topology_each_cpu_is_a_core(tmp_path):
    assert cores.topology([2, 0], tmp_path) == [Core(0, (0,)), Core(0, (2,))]


def test_named_shards_and_cpus_override_the_quota(tmp_path, monkeypatch):
    assert [block.cpus for block in cores.divide(machine(tmp_path, per_node=2), 1, 1, 3)] == [(0,), (1,), (0,)]
    monkeypatch.setattr(cores, "quota", lambda: 1)
    mask = cores.allowed()
    assert len(cores.blocks(None, 1, None)) == 1
    assert sorted(cpu for block in cores.blocks(tuple(mask), 1, None) for cpu in block.cpus) == mask


def test_blocks_never_overlap_cross_a_node_or_pass_the_quota():
    rng = random.Random(0)
    for _ in range(500):
        found = sorted(Core(rng.randrange(3), (cpu,)) for cpu in range(rng.randrange(1, 40)))
        nodes = {core.cpus[0]: core.node for core in found}
        size, limit = rng.randrange(1, 9), rng.choice([None, rng.randrange(1, 50)])
        blocks = cores.divide(found, size, limit, None)
        used = [cpu for block in blocks for cpu in block.cpus]
        assert used and len(used) == len(set(used))
        assert len(used) <= limit if limit else len(used) == len(found)
        assert all(block.threads <= size and len({nodes[cpu] for cpu in block.cpus}) == 1 for block in blocks)
