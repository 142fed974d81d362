import builtins
import errno
import tarfile

import pytest

from support import shared_data
from tracer import list_gpus
from tracer.kfd.topology import scan


@pytest.fixture(scope="module")
def topologies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("topologies")
    with tarfile.open(shared_data("topologies.tar.gz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return lambda name: scan(folder / name / "topology")


@pytest.mark.parametrize(
    ("name", "with_id", "without_id", "devices", "architecture"),
    [
        ("mi210-8gpu", 0, 8, 8, "gfx90a"),
        ("mi300-63-partitions", 0, 63, 8, "gfx942"),
        ("mi308-32-partitions", 32, 0, 8, "gfx942"),
        ("old-kernel", 2, 0, 2, None),
    ],
)
def test_real_topologies(topologies, name, with_id, without_id, devices, architecture):
    found = topologies(name)
    gpus = found.gpus + found.without_id
    assert (len(found.gpus), len(found.without_id), found.hidden) == (with_id, without_id, 0)
    assert len({gpu.unique_id for gpu in gpus}) == devices
    assert {gpu.architecture for gpu in gpus} == {architecture}
    assert [gpu.node for gpu in gpus] == sorted(gpu.node for gpu in gpus)


def test_partitions_share_their_pci_address(topologies):
    first = topologies("mi308-32-partitions").gpus[:4]
    assert [(gpu.pci_address, gpu.partition) for gpu in first] == [
        ("0000:0a:00.0", n) for n in range(4)
    ]
    assert topologies("mi210-8gpu").without_id[0].partition is None


def node(root, number, **files):
    (folder := root / "nodes" / str(number)).mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_bytes(text)


def test_missing_and_odd_files(tmp_path):
    assert list_gpus(tmp_path) == []
    node(tmp_path, 0, gpu_id=b"0\n", properties=b"cpu_cores_count 8\nsimd_count 0\n")
    node(tmp_path, 10, gpu_id=b"77\n")
    node(tmp_path, 2, gpu_id=b"5\n", name=b"\xff\n", properties=b"junk\nlocation_id x\n")
    node(tmp_path, 3)
    assert [(g.gpu_id, g.name, g.pci_address) for g in list_gpus(tmp_path)] == [
        (5, "\\xff", None),
        (77, None, None),
    ]


def test_a_node_that_the_device_cgroup_hides_is_counted(tmp_path, monkeypatch):
    node(tmp_path, 1, gpu_id=b"5\n")
    node(tmp_path, 2, gpu_id=b"6\n")
    real_open = builtins.open

    def deny_the_first(path, *arguments):
        if "/nodes/1/" in path:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return real_open(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", deny_the_first)
        found = scan(tmp_path)
    assert ([gpu.gpu_id for gpu in found.gpus], found.hidden) == ([6], 1)


def mi300(root, number, function, unique_id):
    properties = (
        f"gfx_target_version 90402\nlocation_id {0x0A00 + function}\n"
        f"unique_id {unique_id}\ndrm_render_minor {128 + number}\n"
    )
    node(root, number, gpu_id=b"%d\n" % (100 + number), properties=properties.encode())


def addresses(root):
    return [(gpu.pci_address, gpu.partition) for gpu in list_gpus(root)]


@pytest.fixture
def pci(tmp_path, monkeypatch):
    monkeypatch.setattr("tracer.kfd.topology.PCI_DEVICES", str(tmp_path / "pci"))
    return lambda path: (tmp_path / "pci" / path).mkdir(parents=True)


def test_partitions_that_each_have_a_unique_id(tmp_path, pci):
    for number in range(4):
        mi300(tmp_path, number, function=number, unique_id=700 + number)
    assert addresses(tmp_path) == [("0000:0a:00.0", number) for number in range(4)]


def test_a_job_that_is_given_one_partition(tmp_path, pci):
    pci("0000:0a:00.0/drm/renderD128")
    mi300(tmp_path, 3, function=3, unique_id=703)
    assert addresses(tmp_path) == [("0000:0a:00.0", 3)]


def test_virtual_functions_of_one_slot_are_no_partitions(tmp_path, pci):
    for number in range(2):
        pci(f"0000:0a:00.{number}/drm/renderD{128 + number}")
        mi300(tmp_path, number, function=number, unique_id=700)
    assert addresses(tmp_path) == [("0000:0a:00.0", None), ("0000:0a:00.1", None)]
