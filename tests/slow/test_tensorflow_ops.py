"""Each translation against TensorFlow itself: with fixed shapes, and with dimensions that stay open."""

from functools import partial
from itertools import product

import numpy as np
import pytest

from tests.support.tensorflow_graphs import assert_matches, floats, integers, raw, recorded, saved, tf, v1

pytestmark = pytest.mark.slow

IMAGE, VOLUME, CUBE, ROWS = floats(2, 7, 6, 4), floats(2, 4, 5, 3, 2), floats(3, 4, 5), floats(3, 5)
EDGES = np.array([-3.5, -2.5, -1, -0.5, -1e-9, 0, 1e-9, 0.3, 0.5, 1, 1.5, 7, 100, np.inf, -np.inf, np.nan], np.float32)
PAIRS = [each.ravel() for each in np.meshgrid(*[np.array([-7, -2.5, -1, 0, 0.5, 2, 3], np.float32)] * 2)]
WHOLE = [each.ravel() for each in np.meshgrid(np.arange(-7, 8, dtype=np.int32), np.array([-3, -1, 2, 5], np.int32))]
CASES = {}


def case(name, build, *arrays):
    assert name not in CASES
    CASES[name] = build, [np.asarray(each) for each in arrays]


def positional(op, **attributes):
    return lambda *inputs: getattr(raw, op).__wrapped__(*inputs, **attributes)


def pooled(x):
    """Leaves the channels first."""
    return tf.nn.max_pool2d(x, 2, 1, "SAME")


for op in """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv IsFinite IsInf IsNan
LeakyRelu Log Log1p Neg OnesLike Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Snapshot Softplus
Softsign Sqrt Square Tan Tanh ZerosLike""".split():  # noqa: SIM905
    case(op, positional(op), EDGES)
for op in ("Abs", "Neg", "Sign", "Square", "Relu", "Relu6", "Invert", "Round"):
    case(f"{op} int", positional(op), WHOLE[0])
BOTH = "Add AddV2 Sub Mul Div Maximum Minimum Equal NotEqual Less LessEqual Greater GreaterEqual FloorDiv FloorMod Mod"
for op in f"{BOTH} RealDiv Pow Atan2 DivNoNan MulNoNan SquaredDifference Xdivy Xlogy Xlog1py ApproximateEqual".split():
    case(op, positional(op), *PAIRS)
for op in f"{BOTH} TruncateDiv TruncateMod BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift".split():
    case(f"{op} int", positional(op), *WHOLE)
case("logic", lambda a, b: [a & b, a | b, ~a, tf.equal(a, b), tf.where(a, b, ~b)], ROWS > 0, ROWS[::-1] > 0)
case("Select rows", raw.Select.__wrapped__, CUBE[:, 0, 0] > 0, CUBE, -CUBE)
case("Select scalar", raw.Select.__wrapped__, True, CUBE, -CUBE)
case("SelectV2", lambda x: tf.where(pooled(x) > 0.5, floats(4), x), IMAGE)
case("Where", lambda x: tf.where(x > 0), CUBE)
case("boolean mask", lambda x: tf.boolean_mask(x, x[:, 0, 0] > -0.5), CUBE)
case("clip", lambda x: raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.25), CUBE)
case("casts", lambda x: [tf.cast(x * 9, t) for t in ("int32", "int64", "bool", "float16", "float64", "int8")], CUBE)
case("Bitcast", lambda x: tf.bitcast(x, tf.int32), CUBE)
case("half", lambda x: tf.nn.relu(x + np.float16([1, 2, 3, 4, 5])) * np.float16(2), CUBE.astype(np.float16))
case("Bucketize", positional("Bucketize", boundaries=[-1, 0, 0.5]), CUBE)
case("fake quant", lambda x: tf.quantization.fake_quant_with_min_max_args(x, -1.1, 2, 4, True), CUBE)
case("fake quant vars", lambda x: tf.quantization.fake_quant_with_min_max_vars(x, -1.1, 2.0), CUBE)
case("gelu", lambda x: [tf.nn.gelu(x), tf.nn.gelu(x, True), tf.nn.silu(x), tf.math.l2_normalize(x, -1)], CUBE)
case("bias first", lambda x: tf.nn.bias_add(x, floats(7), "NCHW"), IMAGE)
case(
    "broadcast into images",
    lambda x, y: [pooled(x) + y, y[:4, 0] * pooled(x), tf.add_n([pooled(x), x, x])],
    IMAGE,
    floats(6, 1),
)

for op, axes, keeps in product(("Sum", "Mean", "Max", "Min", "Prod"), ([1, 2], -1, [0], [], [0, 1, 2, 3], [2]), (0, 1)):
    reduce = positional(op, axis=axes or np.zeros(0, np.int32), keep_dims=bool(keeps))
    case(f"{op} {axes} {keeps}", lambda x, reduce=reduce: [reduce(x), reduce(pooled(x))], IMAGE / 2)
case("All Any", lambda x: [tf.reduce_all(x, 1), tf.reduce_any(x, [0, 2], True), tf.reduce_any(x)], CUBE > -1)
case("Mean int", lambda x: [tf.reduce_mean(x, 1), tf.reduce_prod(x, 0)], integers(3, 4, low=-9, high=9))
case("norm", lambda x: [tf.math.reduce_euclidean_norm(x, 1), tf.nn.l2_loss(x), tf.reduce_logsumexp(x, 2)], CUBE)
case("arg", lambda x: [tf.argmax(pooled(x), -1), tf.argmin(x, 1, tf.int32), tf.argmax(pooled(x), 0)], IMAGE)
case("softmax", lambda x: [tf.nn.softmax(pooled(x)), tf.nn.log_softmax(x), tf.nn.softmax(x, 1)], IMAGE)
for exclusive, reverse in product((False, True), repeat=2):
    case(
        f"scan {exclusive} {reverse}",
        lambda x, how=(1, exclusive, reverse): [tf.cumsum(x, *how), tf.math.cumprod(x, *how)],
        CUBE,
    )
case("top k", lambda x: [*tf.math.top_k(x, 2), tf.sort(x, 1), tf.argsort(x)], CUBE)
case("in top k", lambda x, y: tf.math.in_top_k(y, x, 2), ROWS, integers(3))
case("loss", positional("SoftmaxCrossEntropyWithLogits"), ROWS, np.eye(3, 5, dtype=np.float32))
case("sparse loss", positional("SparseSoftmaxCrossEntropyWithLogits"), ROWS, integers(3))
case("unique", tf.unique_with_counts, integers(12))
for kind in ("Sum", "Prod", "Max", "Min"):
    case(f"unsorted {kind}", positional(f"UnsortedSegment{kind}", num_segments=4), CUBE, np.int32([2, -1, 2]))
for kind in ("Sum", "Mean", "Prod", "Max", "Min"):
    case(f"segment {kind}", positional(f"Segment{kind}"), CUBE, np.int32([0, 2, 2]))
for kind in ("Sum", "Mean", "SqrtN"):
    case(f"sparse {kind}", positional(f"SparseSegment{kind}"), ROWS, np.int32([2, 0, 1, 1]), np.int32([0, 0, 2, 2]))

SUBSCRIPTS = np.s_[
    1, -1, ::-1, 1:, :-1, 5:1, ..., None, -9:9:2,
]  # fmt: skip
SUBSCRIPTS += (
    *(np.s_[:, 2], np.s_[..., -1], np.s_[..., None], np.s_[None, 1, ..., None, ::2], np.s_[:, 1:5:2, ::-2, 1:3]),
    *(np.s_[0, ..., 1, None, 2], np.s_[:, None, :, -2], np.s_[:, 5:1:-1], np.s_[:, :2:-1], np.s_[1, 2, 3, 0]),
    *(np.s_[:, -20::-1], np.s_[:, 3:-20:-1]),
)
for subscript in SUBSCRIPTS:
    case(f"subscript {subscript}", lambda x, at=subscript: [x[at], pooled(x)[at]], IMAGE)
case("subscript by data", lambda x, i: [x[i], x[:, i : i + 2], x[..., -i]], CUBE, np.int32(1))
case(
    "Slice", lambda x: [tf.slice(pooled(x), [0, 1, 2, 1], [-1, 3, -1, 2]), tf.slice(x, [0] * 4, tf.shape(x) - 1)], IMAGE
)
case("Slice by data", lambda x, i: tf.slice(x, [0, i, 1], [-1, 2, 3]), CUBE, np.int32(1))
for axis in range(-1, 4):
    case(f"join {axis}", lambda x, a=axis: [tf.concat([pooled(x), x], a), tf.stack([pooled(x), x], a)], IMAGE)
    case(f"unstack {axis}", lambda x, a=axis: tf.unstack(pooled(x), IMAGE.shape[a], a), IMAGE)
    case(f"unit axis {axis}", lambda x, a=axis: tf.squeeze(tf.expand_dims(pooled(x), a) + 1, [a]), IMAGE)
    case(f"gather {axis}", lambda x, a=axis: [tf.gather(pooled(x), i, axis=a) for i in (1, [1, 0], [[1], [0]])], IMAGE)
case("Concat", lambda x: raw.Concat(concat_dim=1, values=[x, x]), CUBE)
case("split", lambda x: [tf.split(pooled(x), 2, 3), tf.split(pooled(x), [1, -1, 2], 1), tf.split(x, 1)], IMAGE)
case("squeeze all", lambda x: tf.squeeze(pooled(x)[:1, :, :1]), IMAGE)
case("transpose", lambda x: [tf.transpose(pooled(x), p) for p in ([0, 3, 1, 2], [0, 2, 3, 1], None)], IMAGE)
case(
    "reshape",
    lambda x: [tf.reshape(pooled(x), [tf.shape(x)[0], -1, 4]), tf.size(x), tf.rank(x), tf.shape_n([x, x])],
    IMAGE,
)
case("flatten", lambda x: tf.reshape(pooled(x), [-1, 168]) @ (floats(168, 3) / 9), IMAGE)
case("flatten otherwise", lambda x: tf.reshape(pooled(x), [-1, 84]) @ (floats(84, 3) / 9), IMAGE)
for mode in ("CONSTANT", "REFLECT", "SYMMETRIC"):
    case(
        f"pad {mode}", lambda x, m=mode: [tf.pad(y, [[0, 0], [1, 2], [3, 0], [0, 1]], m) for y in (x, pooled(x))], IMAGE
    )
case("PadV2", lambda x: tf.pad(x, [[1, 0], [0, tf.shape(x)[0]]], constant_values=3), ROWS)
case(
    "tile", lambda x: [tf.tile(pooled(x), [1, 2, 1, 3]), tf.repeat(x, 2, 1), tf.broadcast_to(x[:1], tf.shape(x))], IMAGE
)
case("fill", lambda x: [tf.fill(tf.shape(x), x[0, 0]), tf.range(tf.shape(x)[1]), tf.linspace(0.0, 1.0, 5)], ROWS)
case("LinSpace", lambda x: raw.LinSpace(start=x[0, 0], stop=4.0, num=5), ROWS)
case(
    "one hot",
    lambda x: [tf.one_hot(x, 3), tf.one_hot(x, 4, 5, -1, 0), tf.one_hot(x, 2, True, False, 1)],
    integers(3, 4, low=-1),
)
case("sequence mask", lambda x: [tf.sequence_mask(x, 5), tf.sequence_mask(x)], integers(6))
case(
    "batched gather", lambda x, i: [tf.gather(x, i, axis=a, batch_dims=1) for a in (1, 2, 3)], IMAGE, integers(2, 3, 2)
)
case("gather nd", lambda x, i: [tf.gather_nd(x, i), tf.gather_nd(x, i[:, :1], 1)], CUBE, integers(3, 2, high=3))
for kind in ("Update", "Add", "Sub", "Max", "Min"):
    case(f"scatter {kind}", positional(f"TensorScatter{kind}"), CUBE, np.int32([[2, 1], [0, 3], [1, 1]]), ROWS)
case("ScatterNd", lambda i, x: tf.scatter_nd(i, x, [4, 5]), np.int32([[1], [3], [1]]), ROWS)
case(
    "SparseToDense",
    lambda i, x: raw.SparseToDense.__wrapped__(i, [3, 4], x, 9.0),
    np.int32([[0, 1], [2, 2]]),
    floats(2),
)
case("reverse", lambda x: [tf.reverse(pooled(x), [1, -1]), tf.roll(x, [2, -1], [1, 2])], IMAGE)
case("reverse sequence", lambda x, n: [tf.reverse_sequence(x, n, a, 0) for a in (1, 2)], CUBE, np.int32([2, 4, 0]))
case("band", lambda x: [tf.linalg.band_part(x, *b) for b in ((-1, 0), (1, 2), (0, -1))], CUBE)
case(
    "diagonals",
    lambda x: [tf.linalg.diag(x), tf.linalg.diag_part(x), tf.linalg.set_diag(x, x[..., 0]), tf.eye(tf.shape(x)[0], 5)],
    CUBE,
)
case("permutation", tf.math.invert_permutation, np.int32([2, 0, 3, 1]))
case("broadcast shape", lambda x, y: tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(y)), CUBE, floats(4, 1))

for a, b in product((False, True), repeat=2):
    case(
        f"matmul {a} {b}",
        lambda x, y, t=(a, b): [tf.matmul(x[0], y, *t), tf.matmul(x, y, *t)],
        floats(2, 4, 4),
        floats(4, 4),
    )
case("tensordot", lambda x: tf.tensordot(x, floats(5, 2), 1), CUBE)
case("einsum", lambda x: [tf.einsum("abc,cde->abde", x, floats(5, 2, 3)), tf.einsum("...qd,...kd->...qk", x, x)], CUBE)
for padding, stride in product(("SAME", "VALID"), (1, 2, 3)):
    how = f"{padding} {stride}"
    for size in (1, 2, 3):
        w = floats(size, 2, 4, 6) / 3
        case(f"conv {how} {size}", partial(tf.nn.conv2d, filters=w, strides=stride, padding=padding), IMAGE)
        for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d):
            case(f"{pool.__name__} {how} {size}", partial(pool, ksize=size, strides=stride, padding=padding), IMAGE)

        def there_and_back(x, w=w, how=(stride, padding)):
            return tf.nn.conv2d_transpose(tf.nn.conv2d(x, w, *how), w / 3, tf.shape(x), *how)

        case(f"deconv {how} {size}", there_and_back, IMAGE)
    strides = [1, stride, stride, 1]
    case(
        f"depthwise {how}",
        partial(tf.nn.depthwise_conv2d, filter=floats(3, 3, 4, 2), strides=strides, padding=padding),
        IMAGE,
    )
    case(f"conv1d {how}", partial(tf.nn.conv1d, filters=floats(2, 5, 3), stride=stride, padding=padding), CUBE)
    case(
        f"conv3d {how}",
        partial(tf.nn.conv3d, filters=floats(2, 3, 2, 2, 3), strides=[1, stride, *strides[1:]], padding=padding),
        VOLUME,
    )
    case(f"pool3d {how}", lambda x, h=(2, stride, padding): [tf.nn.max_pool3d(x, *h), tf.nn.avg_pool3d(x, *h)], VOLUME)
    case(
        f"argmax pool {how}",
        partial(
            tf.nn.max_pool_with_argmax, ksize=2, strides=stride, padding=padding, include_batch_in_index=stride > 1
        ),
        IMAGE,
    )
    case(
        f"patches {how}",
        lambda x, h=(strides, [1, 2, 1, 1], padding): tf.image.extract_patches(x, [1, 2, 3, 1], *h),
        IMAGE,
    )
EXPLICIT = [[0, 0], [1, 0], [0, 1], [0, 0]]
case(
    "explicit", lambda x: [tf.nn.conv2d(x, floats(2, 2, 4, 3), 2, EXPLICIT), tf.nn.max_pool2d(x, 2, 2, EXPLICIT)], IMAGE
)
case("grouped", lambda x: tf.nn.conv2d(x, floats(3, 3, 2, 6), 1, "SAME"), IMAGE)
case("dilated", lambda x: tf.nn.conv2d(x, floats(2, 3, 4, 6), 1, "SAME", dilations=[3, 2]), IMAGE)
case("atrous", lambda x: [tf.nn.atrous_conv2d(y, floats(3, 3, 4, 2), 2, "SAME") for y in (x, pooled(x))], IMAGE)
case(
    "separable",
    lambda x: tf.nn.separable_conv2d(x, floats(3, 3, 4, 2) / 3, floats(1, 1, 8, 3), [1] * 4, "SAME", dilations=[2, 2]),
    IMAGE,
)
case("deconv3d", lambda x: tf.nn.conv3d_transpose(x, floats(3, 2, 3, 4, 2), [2, 8, 9, 6, 4], 2, "SAME"), VOLUME)
case(
    "depthwise back",
    lambda x: raw.DepthwiseConv2dNativeBackpropInput.__wrapped__(
        [2, 14, 12, 2], floats(3, 3, 2, 2), x, [1, 2, 2, 1], "SAME"
    ),
    IMAGE,
)
case("MaxPoolV2", lambda x: raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME"), IMAGE)
case("pool across channels", lambda x: tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"), IMAGE)
case("LRN", lambda x: [tf.nn.lrn(x, 1, 2.0, 0.3, 0.75), tf.nn.lrn(x)], IMAGE)
for op, training in product(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), (False, True)):
    norm = positional(op, is_training=training, exponential_avg_factor=0.25)
    case(f"{op} {training}", lambda x, norm=norm: norm(x, *floats(3, 4), floats(4) ** 2 + 0.5)[:3], IMAGE)
case("norm first", lambda x: v1.nn.fused_batch_norm(x, *floats(2, 7), data_format="NCHW"), IMAGE)
case(
    "moments",
    lambda x: tf.nn.batch_normalization(x, *tf.nn.moments(pooled(x), [1, 2], keepdims=True), 0.5, 2.0, 1e-3),
    IMAGE,
)

for op, size, (corners, centres) in product(
    ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"),
    ([14, 24], [21, 9], [3, 4], [1, 1], [13, 11]),
    ((False, False), (True, False), (False, True)),
):
    case(
        f"{op} {size} {corners} {centres}",
        positional(op, size=size, align_corners=corners, half_pixel_centers=centres),
        IMAGE,
    )
for size, corners in product(([3, 4], [10, 9]), (False, True)):
    case(f"ResizeArea {size} {corners}", positional("ResizeArea", size=size, align_corners=corners), IMAGE)
case("resize by shape", lambda x: [tf.image.resize(x, tf.shape(x)[1:3] * 2, m) for m in ("bilinear", "nearest")], IMAGE)
case("depth and space", lambda x: [y := tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(y[:, 2:], 3)], IMAGE)
case(
    "old batch and space",
    lambda x: v1.batch_to_space(
        raw.SpaceToBatch(input=x, paddings=[[1, 0], [2, 0]], block_size=2), [[0, 1], [1, 1]], 2
    ),
    IMAGE,
)
case("contrast", lambda x: tf.image.adjust_contrast(x, 1.5), IMAGE)
BOXES = np.float32([[0, 0, 1, 1], [0.1, 0.05, 0.9, 1], [0.7, 0.2, 0.1, 1.3], [-0.2, 0.3, 0.4, 0.45]])
for method, size in product(("bilinear", "nearest"), ([3, 4], [1, 2])):
    case(
        f"crop {method} {size}",
        partial(tf.image.crop_and_resize, crop_size=size, method=method, extrapolation_value=7),
        IMAGE,
        BOXES,
        np.int32([0, 1, 1, 0]),
    )
case(
    "NMS",
    lambda b, s: [tf.image.non_max_suppression(b, s, 3), *tf.image.non_max_suppression_with_scores(b, s, 4, 0.4, -0.5)],
    BOXES,
    floats(4),
)
case("NMS padded", lambda b, s: raw.NonMaxSuppressionV4.__wrapped__(b, s, 5, 0.5, -9.0, True), BOXES, floats(4))

for kind, antialias in product(
    ("lanczos3", "lanczos5", "gaussian", "box", "triangle", "keyscubic", "mitchellcubic"), (False, True)
):
    filtered = positional(
        "ScaleAndTranslate",
        size=[3, 10],
        scale=[0.45, 1.7],
        translation=[0.1, -0.6],
        kernel_type=kind,
        antialias=antialias,
    )
    case(f"ScaleAndTranslate {kind} {antialias}", filtered, IMAGE)
case("ScaleAndTranslate by resize", lambda x: tf.image.resize(x, [4, 3], antialias=True), IMAGE)
for padding in ("SAME", "VALID"):
    case(
        f"dilation {padding}",
        positional("Dilation2D", filter=floats(2, 3, 4), strides=[1, 2, 3, 1], rates=[1, 3, 1, 1], padding=padding),
        IMAGE,
    )
FUSED = {
    "paddings": [[0, 0], [1, 2], [2, 1], [0, 0]],
    "filter": floats(3, 3, 4, 2),
    "strides": [1, 2, 2, 1],
    "padding": "SAME",
}
# TensorFlow's two kernels differ from its own unfused ops after the first image of a batch.
case("FusedPadConv2D", positional("FusedPadConv2D", mode="REFLECT", **FUSED), IMAGE[:1])
case(
    "FusedResize",
    positional("FusedResizeAndPadConv2D", size=[9, 9], mode="SYMMETRIC", resize_align_corners=True, **FUSED),
    IMAGE[:1],
)
for mode, kind in product(("MIN_COMBINED", "MIN_FIRST", "SCALED"), (tf.quint8, tf.qint8)):
    levels = integers(3, 5, low=(low := -128 * (kind == tf.qint8)), high=low + 256)
    case(
        f"Dequantize {mode} {kind.name}",
        lambda x, a=(levels, kind), m=mode: (
            x + tf.quantization.dequantize(tf.constant(np.array(a[0], a[1].as_numpy_dtype), a[1]), -1.3, 2.1, m)
        ),
        ROWS,
    )
case("partition", lambda x, owners: tf.dynamic_partition(x, owners, 3), CUBE, integers(3, 4, high=3))
case(
    "partitioned table",
    lambda ids: tf.nn.embedding_lookup([tf.constant(floats(2, 5)), tf.constant(ROWS[:2])], ids),
    integers(2, 3),
)
case(
    "search sorted",
    lambda x, y: [tf.searchsorted(tf.sort(x), y, side) for side in ("left", "right")],
    integers(2, 6),
    integers(2, 3),
)

STATE, LSTM = floats(2, 4, 3), (floats(8, 12) / 2, *floats(3, 3), floats(12))
for peephole in (False, True):
    case(
        f"LSTM cell {peephole}",
        lambda x, p=peephole: raw.LSTMBlockCell.__wrapped__(x[0], *STATE, *LSTM, use_peephole=p),
        CUBE,
    )
    for op in ("BlockLSTM", "BlockLSTMV2"):
        case(f"{op} {peephole}", lambda x, op=op, p=peephole: positional(op, use_peephole=p)(3, x, *STATE, *LSTM), CUBE)
case(
    "GRU cell",
    lambda x: raw.GRUBlockCell.__wrapped__(x[0], STATE[0], floats(8, 6), floats(8, 3), floats(6), floats(3)),
    CUBE,
)


@pytest.mark.parametrize("name", CASES)
def test_an_op_matches_tensorflow_with_fixed_shapes(name, tmp_path):
    assert_matches(*recorded(*CASES[name], tmp_path), fallback=False)


def open_dims(shape):
    """All but the channels."""
    return [*[None] * (len(shape) - 1), shape[-1] if len(shape) > 1 else None] if shape else []


@pytest.mark.parametrize("name", CASES)
def test_an_op_matches_tensorflow_with_open_dimensions(name, tmp_path):
    dims = (
        (lambda shape: [None, *shape[1:]])
        if name.startswith(("ResizeArea", "ResizeBicubic", "ScaleAndTranslate"))
        else open_dims
    )
    path, inputs, expected = recorded(*CASES[name], tmp_path, dims)
    shapes = {key: [size or -1 for size in dims(values.shape)] for key, values in inputs.items()}
    assert_matches(path, inputs, expected, input_shapes=shapes, fallback=False)


def test_the_ops_that_grappler_fuses_match(tmp_path):
    def build(x):
        y = tf.nn.leaky_relu(tf.nn.bias_add(tf.nn.conv2d(x, floats(3, 3, 4, 2) / 3, 1, "SAME"), floats(2)), 0.1)
        y = tf.nn.conv2d(y, floats(1, 1, 2, 2), 1, "SAME")
        y = tf.nn.relu6(v1.nn.fused_batch_norm(y, *floats(3, 2), [1.0, 2.0], is_training=False)[0])
        return tf.nn.relu(tf.nn.bias_add(tf.reshape(y, [2, -1]) @ (floats(84, 3) / 9), floats(3)))

    path, inputs, expected = recorded(build, [IMAGE], tmp_path)
    graph_def = v1.GraphDef.FromString(path.read_bytes())
    for node in graph_def.node:
        node.device = "/device:CPU:0"
    meta = v1.train.export_meta_graph(graph_def=graph_def, graph=tf.Graph())
    meta.collection_def["train_op"].node_list.value.append("y0")
    config = v1.ConfigProto(graph_options={"rewrite_options": {"optimizers": ["remap"], "min_graph_nodes": -1}})
    from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

    fused = OptimizeGraph(config, meta)
    assert {"_FusedConv2D", "_FusedMatMul"} <= {node.op for node in fused.node}
    assert_matches(saved(fused, tmp_path), inputs, expected, fallback=False)
