"""Op types, under the names that ONNX and Ascend's profilers give them."""

import re
from functools import cache

FUSED = "FusionOp_"

_VERSION = re.compile(r"(V\d+|(?<=[a-z])D|Vm|Ext)+$")
_SPELLINGS = {
    "add": "biasadd",
    "applyadamw": "adam applyadam",
    "applymomentum": "fusedmulapplymomentum",
    "applysgd": "fusedmuladdn applygradientdescent",
    "argmax": "argmaxwithvalue argmin argminwithvalue",
    "attention": "fusedinferattentionscore flashattentionscore promptflashattention increflashattention",
    "attentiongrad": "flashattentionscoregrad",
    "averagepool": "avgpool",
    "averagepoolgrad": "avgpoolgrad",
    "batchnormalization": "bntrainingupdate bninfer batchnorm",
    "clip": "clipbyvalue relu6",
    "conv": "conv2d conv3d depthwiseconv2d",
    "convfiltergrad": "conv2dbackpropfilter conv3dbackpropfilter depthwiseconv2dbackpropfilter",
    "convinputgrad": "conv2dbackpropinput conv3dbackpropinput depthwiseconv2dbackpropinput convtranspose "
    "conv2dtranspose conv3dtranspose deconvolution",
    "div": "realdiv",
    "dropout": "dropoutdomask",
    "expand": "broadcastto",
    "gathergrad": "unsortedsegmentsum embeddingdensegrad",
    "greaterorequal": "greaterequal",
    "groupnormalization": "groupnorm instancenormalization instancenorm",
    "layernormalization": "layernorm",
    "lessorequal": "lessequal",
    "matmul": "gemm batchmatmul",
    "matmulinteger": "quantbatchmatmul quantmatmul qlinearmatmul",
    "max": "maximum",
    "maxpoolgrad": "maxpoolgradwithargmax",
    "min": "minimum",
    "normalizationgrad": "layernormxbackprop",
    "not": "logicalnot",
    "and": "logicaland",
    "or": "logicalor",
    "reducel2": "lpnorm lpnormreduce",
    "reducemax": "globalmaxpool reducemin",
    "reducemean": "globalaveragepool",
    "resize": "resizenearestneighbor",
    "rmsnormalization": "rmsnorm",
    "rmsnormgrad": "rmsnormalizationgrad",
    "rotarymul": "rotaryembedding rotarypositionembedding",
    "rotarymulgrad": "rotarypositionembeddinggrad",
    "slice": "stridedslice",
    "slicegrad": "stridedslicegrad",
    "sum": "addn",
    "updatestatistics": "bntrainingreduce",
    "where": "select",
}
_CANONICAL = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}


@cache
def steps_of(op_type: str) -> tuple[str, ...]:
    """The ops in a kernel, each by one name whoever spelt it: FusionOp_Conv2D_ReLUV2 is ("conv", "relu")."""
    names = op_type.removeprefix(FUSED).split("_") if op_type.startswith(FUSED) else [op_type]
    bare = (re.sub(r"[^a-z0-9]", "", _VERSION.sub("", name).lower()) for name in names)
    return tuple(_CANONICAL.get(name, name) for name in bare)
