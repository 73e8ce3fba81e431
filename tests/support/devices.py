"""Devices made to measure."""

from npulab.simulator.hardware.device import Device, load_device


def device_with(**figures):
    """A 910B2 with some figures changed, as in `device_with(task_slots=100, cube=2)`."""
    description = load_device("910B2").model_dump()
    for key, figure in figures.items():
        (section,) = (section for section in description.values() if isinstance(section, dict) and key in section)
        section[key] = figure
    return Device.model_validate(description)
