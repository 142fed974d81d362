"""Versions and changed parameters, from a constructed sysfs."""

from tracer.host.settings import read_settings

DEVICES = "sys/bus/pci/drivers/amdgpu"
PARAMETERS = "sys/module/amdgpu/parameters"


def settings_of(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")
    return read_settings(str(root))


def test_firmware_versions_and_changed_parameters_are_read(tmp_path):
    files = {
        f"{DEVICES}/0000:0a:00.0/fw_version/mes_fw_version": "0x00000083",
        f"{DEVICES}/0000:0a:00.0/fw_version/mec_fw_version": "0x00000020",
        f"{DEVICES}/0000:0a:00.0/fw_version/smc_fw_version": "0x004e8000",
        f"{DEVICES}/0000:0b:00.0/fw_version/mes_fw_version": "0x00000000",
        f"{DEVICES}/0000:0b:00.0/fw_version/mec_fw_version": "0x000000a7",
        f"{DEVICES}/0000:0b:00.0/fw_version/sdma_fw_version": "nonsense",
        f"{DEVICES}/bind": "",
        f"{PARAMETERS}/ppfeaturemask": "0xffffffff",
        f"{PARAMETERS}/runpm": "-1",
        f"{PARAMETERS}/mcbp": "0",
        f"{PARAMETERS}/disable_cu": "(null)",
    }
    assert settings_of(tmp_path, files) == {
        "firmware.MES": "0x83",
        "firmware.MEC": "0x20, 0xa7",
        "firmware.SMU": "78.128.0",
        "amdgpu.ppfeaturemask": "0xffffffff",
    }


def test_the_topology_stands_in_where_the_devices_are_hidden(tmp_path):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    files = {
        f"{nodes}/0/properties": "cpu_cores_count 8",
        f"{nodes}/1/properties": "sdma_fw_version 19\nfw_version 167",
    }
    assert settings_of(tmp_path, files) == {"firmware.MEC": "0xa7", "firmware.SDMA": "0x13"}
