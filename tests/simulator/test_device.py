"""Device descriptions, as shipped and as users edit them."""

import re
from importlib.resources import files

import pytest

from npulab.simulator.device import load_device
from npulab.simulator.errors import InputError

SHIPPED = (files("npulab.simulator") / "devices" / "910B2.toml").read_text(encoding="utf-8")


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (path := tmp_path / "mine.toml").write_bytes(text.encode(encoding))
        return path

    return save


def edited(key, line):
    text, count = re.subn(rf"(?m)^{key} =.*$", line, SHIPPED)
    assert count == 1
    return text


@pytest.mark.parametrize("name", ["910B2", "910b2", "Ascend910B2", "ASCEND910b2", " Ascend 910B2 ", "ascend-910b2"])
def test_a_shipped_device_is_found_with_or_without_ascend_in_any_case(name):
    device = load_device(name)
    assert (device.name, device.cores.cube, device.memory.hbm_bytes) == ("910B2", 24, 64 << 30)


@pytest.mark.parametrize("name", ["H100", "", "ascend", "absent.toml", "."])
def test_an_unknown_device_gets_the_list_of_known_ones(name):
    with pytest.raises(InputError, match=r"no device or file is named .*; use .*910B2.* or a TOML file"):
        load_device(name)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(SHIPPED, "utf-8-sig"), (SHIPPED.replace("\n", "\r\n"), "utf-8"), (edited("cube", "cube = 24.0"), "utf-8")],
    ids=["byte order mark", "CRLF", "a whole float"],
)
def test_a_copy_saved_another_way_is_the_same_device(saved, text, encoding):
    assert load_device(saved(text, encoding)) == load_device("910B2")


def test_an_edited_figure_is_read(saved):
    assert load_device(saved(edited("hbm_bytes", "hbm_bytes = 32e9"))).memory.hbm_bytes == 32 * 10**9


@pytest.mark.parametrize(
    ("key", "line", "message"),
    [
        ("cube", "cube = 0", "cores.cube: .*greater than 0"),
        ("cube", "cube = 2.5", "cores.cube: .*integer"),
        ("cube", "cube = true", "cores.cube: .*true or false"),
        ("cube", "", "cores.cube: Field required"),
        ("cube", "cubes = 24", "cores.cubes: "),
        ("hbm_bytes", 'hbm_bytes = "64 GiB"', "memory.hbm_bytes: .*integer"),
        ("hbm_gb_s", "hbm_gb_s = inf", "memory.hbm_gb_s: .*finite"),
        ("hbm_gb_s", "hbm_gb_s = nan", "memory.hbm_gb_s: "),
        ("hbm_gb_s", "hbm_gb_s = true", "memory.hbm_gb_s: .*true or false"),
        ("efficiency", "efficiency = 62", "links.efficiency: .*less than or equal to 1"),
        ("task_slots", "task_slots = 3", "limits.task_slots: "),
        ("format", "format = 1", "format: "),
    ],
)
def test_a_wrong_figure_is_named_by_its_key(saved, key, line, message):
    with pytest.raises(InputError, match=rf"mine\.toml does not describe a device: .*{message}"):
        load_device(saved(edited(key, line)))


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [("format = 1\nname = 910B2\n", "utf-8", "line 2"), (SHIPPED, "utf-16", "can't decode")],
    ids=["syntax", "UTF-16"],
)
def test_a_file_that_is_not_toml_is_refused_with_the_cause(saved, text, encoding, cause):
    with pytest.raises(InputError, match=f"is not a TOML file in UTF-8: .*{cause}"):
        load_device(saved(text, encoding))
