"""The bytes that a kernel moves."""

import re

from npulab.simulator.hardware.cost.formula import Needs
from npulab.simulator.hardware.cost.names import steps_of
from npulab.simulator.hardware.device import Device
from npulab.simulator.program.tensors import TensorType
from npulab.simulator.program.work import OpClass, Work

_LOOKUP = re.compile(r"gather(elements|nd)?|embedding|index(select)?")


def accessed_operands(work: Work) -> tuple[TensorType, ...]:
    """The operands, cut down to what is really read or written."""
    if work.op_class is OpClass.FILL:
        # A kernel that only clears lists the operands of the one that it prepares, which accumulates in float32.
        return work.outputs or tuple(tensor for tensor in work.inputs[-1:] if tensor.dtype.itemsize == 4)
    operands = (*work.inputs, *work.outputs)
    if not work.inputs or not work.outputs:
        return operands
    name, source = steps_of(work.op_type)[0], work.inputs[0]
    if name == "gathergrad":  # adds to some rows of a table
        updates = min(tensor.size for tensor in work.inputs if tensor.dtype == source.dtype)
        return tuple(tensor.with_shape([updates]) if tensor.size > updates else tensor for tensor in operands)
    yielded = sum(tensor.size for tensor in work.outputs)
    is_lookup = work.op_class is OpClass.INDEX and _LOOKUP.fullmatch(name)
    if source.size > yielded and (is_lookup or work.op_class is OpClass.COPY):
        return (source.with_shape([yielded]), *operands[1:])
    return operands


def traffic_needs(nbytes: float, cores: int, operands: int, device: Device) -> Needs:
    """The needs of a kernel that moves `nbytes` and computes nothing."""
    memory = device.memory
    return Needs(
        launch=device.costs.kernel_launch_ns,
        cores=cores,
        operands=operands,
        l2=nbytes / memory.l2_gb_s,
        hbm=nbytes / memory.hbm_gb_s,
        footprint=nbytes / max(memory.l2_bytes, 1),
    )
