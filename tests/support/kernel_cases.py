"""Nodes for the kernels of attention, recurrence, sampling, indexing and quantisation, and for the rarer ones."""

import numpy as np
from onnx import TensorProto

from tests.support.nodes import Case, booleans, integers
from tests.support.onnx_models import floats

X, IMAGE, VOLUME = floats(2, 3, 4), floats(2, 4, 6, 8), floats(1, 2, 3, 4, 5)
INTS, TIES = integers(2, 3, 4, dtype=np.int32), np.round(floats(3, 4, 5))
BYTES = integers(3, 4, low=0, high=256, dtype=np.uint8)

ELEMENTS = [
    *(Case(op, 3 * X) for op in ("Atan", "Sinh", "Cosh", "Asinh", "Selu", "Celu", "Softsign", "Mish")),
    *(Case(op, np.tanh(X)) for op in ("Tan", "Asin", "Acos", "Atanh")),
    Case("Acosh", np.abs(X) + 1),
    *(Case(op, X, alpha=0.3) for op in ("Selu", "Celu", "ThresholdedRelu")),
    *(Case("IsInf", np.float32([-np.inf, 0, np.nan, np.inf]), detect_negative=flag) for flag in (0, 1)),
    *(Case(op, INTS, INTS[0, 0]) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    Case("BitwiseNot", BYTES),
    *(Case("BitShift", BYTES, np.uint8([0, 1, 5, 7]), direction=way) for way in ("LEFT", "RIGHT")),
    Case("BitCast", X, to=TensorProto.INT32),
    Case("Mean", X, floats(4), floats(3, 1)),
    Case("Clip", X, np.array(-0.5, np.float32), np.array(0.25, np.float32), since=11),
    Case("Clip", np.float32([-np.inf, 0, np.inf]), None, np.array(2, np.float32), since=11),
    Case("Clip", INTS, None, np.array(2, np.int32), since=12),
]

STATISTICS = [
    *(Case(op, np.abs(X)) for op in ("ReduceL1", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")),
    *(Case(op, X, [0, -1], keepdims=0, since=18) for op in ("ReduceL1", "ReduceSumSquare", "ReduceLogSumExp")),
    Case("ReduceLogSumExp", 500 * X, [1], since=18, before=28),
    *(Case(op, np.int32([3, 30]), before=28) for op in ("ReduceLogSum", "ReduceLogSumExp")),
    Case("ReduceL2", np.int32([50_000, 50_000])),
    *(Case(op, X, 1, exclusive=skip, reverse=way) for op in ("CumSum", "CumProd") for skip in (0, 1) for way in (0, 1)),
    Case("CumSum", INTS, np.array(-1)),
    *(Case("LpNormalization", TIES, p=p, axis=0) for p in (1, 2)),
    Case("LpPool", IMAGE, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1], p=3),
    Case("GroupNormalization", IMAGE, floats(4), floats(4, seed=1), num_groups=2, epsilon=0.1, since=21),
    Case("GroupNormalization", IMAGE, floats(2), floats(2, seed=1), num_groups=2, before=21),
    *(Case(op, TIES, axis=1, keepdims=keep) for op in ("ArgMax", "ArgMin") for keep in (0, 1)),
    *(Case(op, TIES, axis=-1, select_last_index=1, since=12) for op in ("ArgMax", "ArgMin")),
    Case("Hardmax", TIES, axis=1),
    Case("TopK", TIES, k=2, outputs=2, before=10),
    Case("TopK", TIES, [1], outputs=2, since=10),
    *(Case("TopK", x, [3], axis=1, largest=way, outputs=2, since=11) for x in (TIES, INTS) for way in (0, 1)),
    *(Case("TopK", np.float32([1, np.nan, 3, np.inf]), [2], largest=way, outputs=2, since=11) for way in (0, 1)),
    Case("TopK", np.int64([np.iinfo(np.int64).min, 0, 5]), [2], outputs=2, since=11),
]

PLACES, REPEATED = np.int64([[[1, -1]], [[0, 2]]]), np.int64([[1], [0], [1]])
INDEXING = [
    Case("GatherND", X, PLACES),
    Case("GatherND", INTS, np.int64([1, 2, -1])),
    Case("GatherND", X, PLACES, batch_dims=1, since=12),
    Case("ScatterND", X, PLACES, floats(2, 1, 4)),
    *(Case("ScatterND", X, REPEATED, floats(3, 3, 4), reduction=how, since=18) for how in ("add", "mul", "max", "min")),
    Case("ScatterElements", X, PLACES, floats(2, 1, 2), axis=1),
    Case("ScatterElements", INTS[0], REPEATED, INTS[1, :, :1], reduction="add", since=16),
    Case("TensorScatter", IMAGE, floats(2, 4, 2, 8)),
    Case("TensorScatter", IMAGE, floats(2, 4, 2, 8), np.int64([4, 1])),
    Case("TensorScatter", X, floats(2, 2, 4), np.int64([2, 4]), mode="circular"),
    *(Case("Trilu", X, k, upper=upper) for k in (None, -1, np.array(2), [9]) for upper in (0, 1)),
    Case("Trilu", booleans(3, 3)),
    Case("OneHot", np.int64([[2, 0], [1, 7]]), [3], [-1.0, 5.0], axis=1),
    Case("OneHot", np.float32([-1, 2]), 4.0, np.float32([0, 1]), since=11),
    Case("DepthToSpace", floats(2, 12, 2, 3), blocksize=2),
    Case("DepthToSpace", floats(2, 12, 2, 3), blocksize=2, mode="CRD", since=11),
    Case("SpaceToDepth", IMAGE, blocksize=2),
    Case("SpaceToDepth", IMAGE, blocksize=2, mode="CRD", since=28),
    Case("ReverseSequence", X, np.int64([2, 1, 2])),
    Case("ReverseSequence", X, np.int64([3, 2]), batch_axis=0, time_axis=1),
    Case("EyeLike", floats(3, 4), k=1, dtype=TensorProto.INT32),
    *(Case("Range", *bounds) for bounds in ([1, 9, 3], [9, 1, -2], [1, 0, 1], [0.5, 2.0, 0.25])),
]

EINSUMS = [
    Case("Einsum", *(floats(*shape, seed=seed) for seed, shape in enumerate(shapes)), equation=equation)
    for equation, *shapes in [
        ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("... i j, ... j k", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("i,j->ji", (3,), (4,)),
        ("ba", (3, 4)),
        ("...ii->...i", (2, 3, 3)),
        ("ij->", (3, 4)),
        ("ij,jk,kl,l->i", (2, 3), (3, 4), (4, 5), (5,)),
    ]
]

COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
REGIONS = [IMAGE, np.float32([[0.5, 1, 7, 4.5], [1, 1, 1.2, 1.3], [-3, 2, 11, 9]]), np.int64([1, 0, 1])]
SAMPLING = [
    Case("Resize", IMAGE, [1, 1, 2.0, 1.5], before=11),
    Case("Resize", IMAGE, np.float32([]), [1, 1, 2.0, 1.5], since=11, before=13),
    *(
        Case("Resize", IMAGE, None, *target, mode=mode, coordinate_transformation_mode=coordinates, since=19)
        for target in ([[1, 1, 1.7, 0.6]], [None, [2, 4, 1, 19]])
        for mode in ("nearest", "linear", "cubic")
        for coordinates in (*COORDINATES, "half_pixel_symmetric")
    ),
    *(
        Case("Resize", INTS, None, [1, 2.0, 2], coordinate_transformation_mode="asymmetric", nearest_mode=how, since=13)
        for how in ROUNDINGS
    ),
    *(Case("Resize", IMAGE, None, [1, 1, 0.4, 0.7], mode=mode, antialias=1, since=18) for mode in ("linear", "cubic")),
    Case("Resize", IMAGE, None, [1, 1, 2.0, 2], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1, since=13),
    Case("Resize", IMAGE[:0], None, None, [0, 4, 7, 7], since=13),
    Case("Resize", VOLUME, None, [1, 1, 2.0, 0.5, 1.4], mode="linear", since=13),
    *(
        Case("Resize", IMAGE, None, None, [9, 9], axes=[3, 2], keep_aspect_ratio_policy=policy, since=18)
        for policy in ("not_larger", "not_smaller")
    ),
    Case(
        "Resize",
        *(IMAGE, [0, 0, 0.4, 0.6, 1, 1, 1.2, 0.8], None, [2, 4, 5, 3]),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=9.0,
        since=13,
    ),
    Case("AffineGrid", floats(2, 2, 3), [2, 1, 3, 4]),
    *(Case("AffineGrid", floats(2, 3, 4), [2, 1, 2, 3, 4], align_corners=align) for align in (0, 1)),
    Case("GridSample", IMAGE, floats(2, 3, 5, 2)),
    *(
        Case("GridSample", IMAGE, floats(2, 3, 5, 2), mode=mode, padding_mode=padding, align_corners=align, since=22)
        for mode in ("linear", "nearest", "cubic")
        for padding in ("zeros", "border", "reflection")
        for align in (0, 1)
    ),
    Case("GridSample", np.float32([[[[np.nan, 1], [2, 3]]]]), np.float32([[[[0.9, 0.9], [5, 5]]]])),
    Case("GridSample", VOLUME, floats(1, 2, 3, 2, 3), since=20),
    *(Case("RoiAlign", *REGIONS, output_height=2, output_width=3, sampling_ratio=ratio) for ratio in (0, 2)),
    Case("RoiAlign", *REGIONS, mode="max", output_height=2, sampling_ratio=1, spatial_scale=0.5),
]

Q, K, V = floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)
PAST = [floats(2, 2, 4, 8), floats(2, 2, 4, 6)]
SOME_KEYS = booleans(3, 5) | np.eye(3, 5, dtype=bool)
ATTENTION = [
    *(Case("Attention", Q, K, V, mask) for mask in (None, SOME_KEYS, floats(2, 1, 3, 5))),
    Case("Attention", Q, K, V, is_causal=1, scale=0.5),
    Case("Attention", Q, K, V, floats(3, 5), softcap=1.5),
    Case("Attention", floats(2, 3, 32), floats(2, 5, 16), floats(2, 5, 12), q_num_heads=4, kv_num_heads=2),
    Case("Attention", Q, K, V, floats(3, 9), *PAST, outputs=3),
    Case("Attention", Q, K[:, :, :3], V[:, :, :3], None, *PAST, is_causal=1, outputs=3),
    *(Case("Attention", Q, K, V, floats(3, 9), *PAST, qk_matmul_output_mode=mode, outputs=4) for mode in (0, 2, 3)),
    Case("Attention", Q, K, V, None, None, None, np.int64([5, 3]), since=24),
    *(Case("RotaryEmbedding", Q, floats(2, 3, 4), floats(2, 3, 4, seed=1), interleaved=way) for way in (0, 1)),
    Case(
        "RotaryEmbedding",
        *(floats(2, 3, 16), floats(9, 2), floats(9, 2, seed=1), integers(2, 3, low=0, high=9)),
        num_heads=2,
        rotary_embedding_dim=4,
    ),
]


def recurrent(op, direction="forward", lengths=None, **attributes):
    """Five steps of three samples, with every optional input."""
    ways, width = 1 + (direction == "bidirectional"), {"RNN": 4, "GRU": 12, "LSTM": 16}[op]
    inputs = [floats(5, 3, 2), floats(ways, width, 2), floats(ways, width, 4) / 2, floats(ways, 2 * width), lengths]
    states = [floats(ways, 3, 4), floats(ways, 3, 4, seed=1), floats(ways, 12)][: 3 if op == "LSTM" else 1]
    return Case(op, *inputs, *states, hidden_size=4, direction=direction, outputs=2 + (op == "LSTM"), **attributes)


RECURRENT = [
    *(
        recurrent(op, direction, lengths)
        for op in ("RNN", "GRU", "LSTM")
        for direction, lengths in [("forward", None), ("reverse", None), ("bidirectional", np.int32([5, 2, 3]))]
    ),
    *(recurrent(op, clip=0.5) for op in ("RNN", "GRU", "LSTM")),
    recurrent("GRU", linear_before_reset=1, lengths=np.int32([4, 0, 1])),
    recurrent("LSTM", input_forget=1),
    recurrent("GRU", activations=["HardSigmoid", "LeakyRelu"], activation_alpha=[0.3, 0.1], activation_beta=[0.4]),
    recurrent("GRU", activations=["Sigmoid", "ScaledTanh"], activation_alpha=[0.5], activation_beta=[0.7]),
    recurrent("LSTM", activations=["Sigmoid", "Affine", "Tanh"], activation_alpha=[0.5], activation_beta=[0.1]),
    Case("LSTM", floats(5, 3, 2), floats(1, 16, 2), floats(1, 16, 4), hidden_size=4),
]


def unsigned(*shape, seed=0):
    return integers(*shape, low=0, high=256, dtype=np.uint8, seed=seed)


def signed(*shape, seed=0):
    """Of seven bits, since ONNX Runtime's kernels for some processors saturate on eight."""
    return integers(*shape, low=-64, high=64, dtype=np.int8, seed=seed)


def scales(*shape, size=0.02):
    return np.asarray(size * (1 + np.abs(floats(*shape))), np.float32)


QUANTIZED_IMAGE = [unsigned(2, 4, 6, 5), scales(), unsigned()]
QUANTIZATION = [
    Case("QuantizeLinear", np.float32([-1e9, -1, 1, 3, 5, 1e9]), 2.0),
    *(Case("QuantizeLinear", 3 * X, scales(), zero) for zero in (unsigned(), signed())),
    Case("QuantizeLinear", X, scales(3), signed(3), since=13),
    Case("QuantizeLinear", X, scales(2, 3, 2), unsigned(2, 3, 2), axis=-1, block_size=3, since=21),
    Case("QuantizeLinear", X, scales(size=1e-5), output_dtype=TensorProto.INT16, since=21),
    Case("QuantizeLinear", (30 * floats(400)).astype(np.float16), np.array(0.37, np.float16), np.int8([0]), since=19),
    Case("DequantizeLinear", BYTES, scales(), unsigned()),
    Case("DequantizeLinear", INTS, scales()),
    Case("DequantizeLinear", signed(3, 4), scales(3), signed(3), axis=0, since=13),
    Case("DequantizeLinear", BYTES, scales(3, 2), unsigned(3, 2), block_size=2, since=21),
    *(Case("DynamicQuantizeLinear", x, outputs=3) for x in (floats(40, 50), np.abs(X), -np.abs(X), 0 * X)),
    Case("MatMulInteger", unsigned(3, 4096), unsigned(4096, 5)),
    Case("MatMulInteger", unsigned(2, 3, 70), signed(70, 5), unsigned(), signed(5)),
    Case("MatMulInteger", unsigned(3, 4), unsigned(4, 5), None, unsigned()),
    Case(
        "QLinearMatMul", unsigned(2, 9, 30), scales(), unsigned(), signed(30, 8), scales(8), signed(8), 0.5, unsigned()
    ),
    Case(
        "ConvInteger", unsigned(2, 4, 6, 5), unsigned(6, 2, 3, 3), unsigned(), unsigned(seed=1), group=2, pads=[1] * 4
    ),
    Case("ConvInteger", unsigned(1, 600, 9), unsigned(2, 600, 3), strides=[2]),
    Case(
        "QLinearConv",
        *(*QUANTIZED_IMAGE, signed(3, 4, 3, 3), scales(3), np.int8([0, 0, 0]), 0.7, unsigned(seed=1)),
        integers(3, low=-9000, high=9000, dtype=np.int32),
        pads=[1, 0, 1, 2],
    ),
    Case("QLinearConv", *QUANTIZED_IMAGE, unsigned(4, 1, 2, 2), scales(), unsigned(), 0.3, unsigned(), group=4),
]

CASES = ELEMENTS + STATISTICS + INDEXING + EINSUMS + SAMPLING + ATTENTION + RECURRENT + QUANTIZATION
