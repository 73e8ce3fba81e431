"""Whole graphs against TensorFlow itself: Keras models, control flow in both forms, host ops and input pipelines."""

import numpy as np
import pytest

import npulab
from npulab.simulator.errors import InputError
from tests.support.tensorflow_graphs import assert_matches, floats, frozen, integers, raw, recorded, saved, tf, v1
from tests.support.transposes import transposed_activations

pytestmark = pytest.mark.slow
keras = pytest.importorskip("keras")
layers = keras.layers


def frozen_case(function, x, folder, batch=None, lower=False):
    concrete = frozen(function, tf.TensorSpec([batch, *x.shape[1:]], x.dtype, "x"), lower=lower)
    results = tf.nest.flatten(concrete(tf.constant(x)))
    expected = {tensor.name: y.numpy() for tensor, y in zip(concrete.outputs, results, strict=True)}
    return saved(concrete.graph.as_graph_def(), folder), {"x": x}, expected


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet50", "MobileNetV3Small", "EfficientNetB0", "DenseNet121"])
def test_a_keras_application_matches_with_no_transpose(name, tmp_path):
    keras.utils.set_random_seed(0)
    model, x = getattr(keras.applications, name)(weights=None, classifier_activation=None), floats(1, 224, 224, 3)
    for layer in model.layers:  # with the first statistics, the signal fades to nothing
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
            layer.gamma.assign(layer.gamma * 0.5)
    model(floats(4, 224, 224, 3), training=True)
    path, inputs, expected = frozen_case(model, x, tmp_path)
    run = npulab.run(path, inputs, fallback=False)
    ((got,), (wanted,)) = run.outputs.values(), expected.values()
    error = np.abs(got - wanted).max() / np.abs(wanted).max()
    print(name, f"{error:.1e}", run.summary["counts"]["nodes"], run.summary["step_ns"])
    assert error < 1e-4
    kernels = [task["op"] for task in run.tasks.to_pylist() if task["kind"] == "kernel"]
    assert len(transposed_activations(path, inputs)) == 1
    convolutions = [at for at, op in enumerate(kernels) if "Conv" in op]
    assert "Transpose" not in kernels  # the input's is part of its conversion to the cube's layout
    assert "TransData" not in kernels[convolutions[0] : convolutions[-1]]
    assert run.summary["violations"] == []


RECURRENT = {
    "LSTM": lambda: [layers.LSTM(4, return_sequences=True), layers.LSTM(3)],
    "GRU": lambda: [layers.Bidirectional(layers.GRU(4, return_sequences=True)), layers.SimpleRNN(2, go_backwards=True)],
    "masked": lambda: [layers.Masking(), layers.LSTM(3, return_sequences=True)],
}


@pytest.mark.parametrize("lower", [False, True], ids=["functional", "frames"])
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_model_runs_on_the_device_in_gears_and_dynamically(name, lower, tmp_path):
    x = floats(2, 5, 3)
    x[0, 3:] = 0
    case = frozen_case(keras.Sequential([keras.Input((5, 3)), *RECURRENT[name]()]), x, tmp_path, lower=lower)
    assert "shapes" not in assert_matches(*case, fallback=False).summary
    assert_matches(*case, input_shapes="x:-1,5,3", fallback=False)
    assert npulab.run(case[0], input_shapes="x:2,5,3", timing_only=True).summary["violations"] == []
    assert_matches(*case, dynamic_batch_size=[1, 2], fallback=False)


def transformer():
    ids = keras.Input((6,), dtype="int32")
    x = layers.Embedding(9, 8, mask_zero=True)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    x = layers.GlobalAveragePooling1D()(layers.Dense(8, "gelu")(x))
    return keras.Model(ids, layers.Dense(3, "softmax")(x)), integers(2, 6, high=9)


def stack(x, *members):
    return keras.Sequential([keras.Input(x.shape[1:]), *members]), x


NETWORKS = {
    "transformer": transformer,
    "text": lambda: stack(
        floats(2, 12, 4),
        layers.Conv1D(5, 3, padding="causal", dilation_rate=2),
        layers.MaxPool1D(),
        layers.Conv1DTranspose(3, 2, 2),
        layers.UpSampling1D(),
        layers.GlobalMaxPool1D(),
    ),
    "decoder": lambda: stack(
        floats(2, 6, 6, 4),
        layers.SeparableConv2D(4, 3),
        layers.GroupNormalization(2),
        layers.PReLU(),
        layers.UpSampling2D(),
        layers.Conv2DTranspose(3, 3, 2, "same"),
        layers.Cropping2D(1),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.Flatten(),
        layers.Dense(2),
    ),
    "video": lambda: stack(
        floats(2, 3, 5, 5, 2),
        layers.ConvLSTM2D(2, 3, return_sequences=True),
        layers.TimeDistributed(layers.Conv2D(2, 2)),
        layers.Conv3D(2, 2),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_small_keras_network_matches(name, tmp_path):
    model, x = NETWORKS[name]()
    case = frozen_case(model, x, tmp_path)
    assert "shapes" not in assert_matches(*case, fallback=False).summary
    assert_matches(*case, input_shapes={"x": (-1, *x.shape[1:])}, fallback=False)


def nested(x):
    def trip(i, y):
        inner = lambda: tf.while_loop(lambda j, z: j < i, lambda j, z: (j + 1, tf.tanh(z + x)), (0, y))[1]  # noqa: E731
        return i + 1, tf.cond(tf.equal(i % 2, 0), inner, lambda: y * 2)

    return tf.while_loop(lambda i, _: i < 5, trip, (0, x))


def one_predicate(x):
    holds = tf.reduce_sum(x) > 0
    a, b = tf.cond(holds, lambda: (x + 1, x * 2), lambda: (x, tf.ones_like(x)))
    return tf.cond(holds, lambda: tf.cond(x[0, 0] > 0, lambda: a * b, lambda: a), lambda: a - b), b


def growing(x):
    invariants = tf.TensorShape([]), tf.TensorShape([None, None])
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.concat([y, y[-1:] * 2], 0)), (0, x), invariants)


def written(x, **kind):
    def trip(i, items):
        return i + 1, items.write(i, x[: i + 1] if "infer_shape" in kind else x[i] * 2)

    items = tf.while_loop(lambda i, _: i < 3, trip, (0, tf.TensorArray(tf.float32, clear_after_read=False, **kind)))[1]
    return items.concat(), items.read(1), items.size()


def scattered(x):
    items = tf.TensorArray(tf.float32, 4, clear_after_read=False).scatter([2, 0, 1], x).write(3, x[0] + 1)
    return items.stack(), items.gather([3, 1]), tf.TensorArray(tf.float32, 3).unstack(x).read(2)


def asserted(x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 99.0)]):
        return tf.identity(x) + 1


STEERED = {
    "nested": nested,
    "one predicate": one_predicate,
    "growing": growing,
    "no trips": lambda x: tf.while_loop(lambda y: tf.reduce_sum(y) > 99, lambda y: (y + 1,), (x,)),
    "case": lambda x: [
        tf.switch_case(tf.cast(x[0, 0] * 0, tf.int32) + i, [lambda: x, lambda: -x, lambda: x * x]) for i in range(-1, 4)
    ],
    "first true": lambda x: tf.case([(x[0, 0] > 0, lambda: x + 1), (x[0, 1] > 0, lambda: x + 2)], lambda: x),
    "other shapes": lambda x: tf.cond(x[0, 0] > 0, lambda: x[0], lambda: x[1:]),
    "map": lambda x: tf.map_fn(lambda row: tf.map_fn(tf.sin, row), x),
    "scan": lambda x: [tf.scan(lambda a, b: a * b + 1, x, reverse=True), tf.foldl(tf.add, x)],
    "sized array": lambda x: written(x, size=3),
    "growing array": lambda x: written(x, size=0, dynamic_size=True),
    "ragged array": lambda x: written(x, size=3, infer_shape=False),
    "scattered": scattered,
    "asserted": asserted,
    "called": lambda x: tf.function(lambda y: tf.function(lambda z: tf.math.top_k(z, 2))(y + x)[::-1])(x),
}


@pytest.fixture(params=["functional", "frames"])
def _either_form(request):
    (v1.disable_control_flow_v2 if request.param == "frames" else v1.enable_control_flow_v2)()
    yield
    v1.enable_control_flow_v2()


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", STEERED)
def test_control_flow_matches(name, sign, tmp_path):
    case = recorded(STEERED[name], [sign * floats(3, 4)], tmp_path, lambda _: [None, None])
    assert_matches(*case, fallback=False)
    assert_matches(*case, input_shapes="x0:-1,-1", fallback=False)


@pytest.mark.usefixtures("_either_form")
def test_an_image_stays_channels_first_through_branches_and_loops(tmp_path):
    def convolved(x):
        return tf.tanh(tf.nn.conv2d(x, floats(3, 3, 2, 2) / 3, 1, "SAME"))

    def build(x, holds):
        y = convolved(x)
        z = tf.cond(holds, lambda: y * 2, lambda: convolved(y))
        return convolved(tf.while_loop(lambda i, _: i < 2, lambda i, w: (i + 1, convolved(w)), (0, z))[1])

    for holds in (True, False):
        path, inputs, expected = recorded(build, [floats(2, 4, 5, 2), np.array(holds)], tmp_path)
        assert_matches(path, inputs, expected)
        assert len(transposed_activations(path, inputs)) == 2


def test_pushes_and_pops_match(tmp_path):
    def build(x):
        items = raw.EmptyTensorList(element_shape=[4], max_num_elements=-1, element_dtype=tf.float32)
        for row in range(3):
            items = raw.TensorListPushBack(input_handle=items, tensor=x[row])
        items, last = raw.TensorListPopBack(input_handle=items, element_shape=[4], element_dtype=tf.float32)
        return last, raw.TensorListStack(input_handle=items, element_shape=[4], element_dtype=tf.float32)

    assert_matches(*recorded(build, [floats(3, 4)], tmp_path))


def test_random_ops_have_their_distributions(tmp_path):
    def build(x):
        shape, kept = tf.shape(x), tf.nn.dropout(tf.ones_like(x), 0.25)
        draws = tf.random.uniform(shape), tf.random.normal(shape), tf.random.truncated_normal(shape), kept
        others = tf.random.uniform(shape, 2, 5, tf.int32), tf.random.stateless_normal(shape, [1, 2])
        return *draws, *others, tf.random.categorical([[0.0, 1.0]], 40_000)

    path, inputs, expected = recorded(build, [floats(200, 200)], tmp_path)
    for name, got in npulab.run(path, inputs, outputs=list(expected)).outputs.items():
        assert (got.dtype, got.shape) == (expected[name].dtype, expected[name].shape)
        assert (got.mean(), got.std()) == pytest.approx((expected[name].mean(), expected[name].std()), abs=0.04)


def test_a_frozen_graph_trains_as_in_tensorflow(tmp_path):
    x, target, weights = floats(4, 5, 5, 2), floats(4, 2), {"filters": floats(3, 3, 2, 3), "dense": floats(27, 2)}
    with tf.Graph().as_default() as graph:
        filters, dense = (tf.constant(values, name=name) for name, values in weights.items())
        image = tf.nn.conv2d(v1.placeholder(tf.float32, [None, 5, 5, 2], "x"), filters, 1, "VALID")
        y = tf.reshape(tf.tanh(image), [-1, 27]) @ dense
        path = saved(graph.as_graph_def(), tmp_path)
        with v1.Session() as session:
            slopes = session.run(tf.gradients(tf.reduce_mean((y - target) ** 2), [filters, dense]), {"x:0": x})
    run = npulab.train(path, {"x:0": x, "target": target}, ranks=2, lr=0.1)
    assert run.weights.keys() == weights.keys()
    for (name, values), slope in zip(weights.items(), slopes, strict=True):
        np.testing.assert_allclose(run.weights[name], values - 0.1 * slope, rtol=1e-5, atol=1e-5)


def test_a_frozen_keras_model_trains_its_trainable_variables_as_tensorflow_does(tmp_path):
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Input((3,)), layers.Dense(4), layers.BatchNormalization(), layers.Dense(2)])
    model.set_weights([np.abs(floats(*each.shape, at + 1)[..., 0]) for at, each in enumerate(model.weights)])
    x, target = floats(6, 3), floats(6, 2)

    def predict(x):
        return model(x) * np.float32([2, 3]) / 9

    path = saved(frozen(predict, tf.TensorSpec([6, 3], name="x")).graph.as_graph_def(), tmp_path)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((predict(x) - target) ** 2)
    for variable, slope in zip(model.trainable_weights, tape.gradient(loss, model.trainable_weights), strict=True):
        variable.assign_sub(0.1 * slope)
    run = npulab.train(path, {"x": x, "target": target}, lr=0.1, steps=2)
    assert run.summary["loss"] == pytest.approx([float(loss), float(np.mean((predict(x) - target) ** 2))], rel=1e-5)


HOSTED = {
    "Lgamma": lambda x: tf.nn.relu(tf.math.lgamma(x * x + 1) + x),
    "UniqueV2": lambda x: [2 * each for each in raw.UniqueV2(x=tf.round(x), axis=[1])],
    "AsString": lambda x: tf.strings.to_hash_bucket_fast(tf.as_string(x) + b"\xff", 7) * 2,
    "Qr": lambda x: tf.function(lambda y: tf.linalg.qr(y).r + 1)(x),
    "MatrixInverse": lambda x: tf.linalg.inv(x[:, :3]) @ x,
}


@pytest.mark.parametrize("op", HOSTED)
def test_tensorflow_runs_an_untranslatable_op_only_where_it_is_allowed(op, tmp_path):
    path, inputs, expected = recorded(HOSTED[op], [floats(3, 4)], tmp_path, lambda _: [None, 4])
    with pytest.raises(InputError, match=rf"(?s)\n  {op}: 1 node.*--allow-tensorflow"):
        npulab.run(path, inputs)
    assert assert_matches(path, inputs, expected, allow_tensorflow=True).summary["fallback"][op] == 1
    for shape in ("x0:3,4", "x0:-1,4"):
        model = npulab.compile(path, outputs=list(expected), input_shapes=shape, allow_tensorflow=True)
        model.save(tmp_path / "model.npum")
        assert model.fallback[op] == 1
        with pytest.raises(InputError, match="only TensorFlow can run"):
            npulab.run(tmp_path / "model.npum", inputs)
        assert_matches(tmp_path / "model.npum", inputs, expected, allow_tensorflow=True)


def test_an_image_may_be_decoded_from_a_constant_or_an_input(tmp_path):
    encoded = tf.io.encode_png(integers(4, 5, 3, high=255, dtype=np.uint8)).numpy()

    def build(text):
        return [tf.cast(tf.io.decode_png(each, 3), tf.float32) / 2 for each in (text, encoded)]

    assert_matches(*recorded(build, [np.array(encoded, object)], tmp_path), allow_tensorflow=True)


def test_a_timing_only_run_needs_no_leave(tmp_path):
    path, *_ = recorded(HOSTED["Lgamma"], [floats(3, 4)], tmp_path)
    run = npulab.run(npulab.compile(path, allow_tensorflow=True), timing_only=True)
    assert run.summary["fallback"] == {"Lgamma": 1}


def piped(folder, make_iterator, steps):
    with tf.Graph().as_default() as graph:
        data = tf.data.Dataset.from_tensor_slices((floats(14, 5, 5, 2), np.arange(14)))
        iterator = make_iterator(
            data.filter(lambda _, label: tf.not_equal(label, 3)).map(lambda x, y: (x * 2, y)).batch(4)
        )
        image, label = iterator.get_next("next")
        features = tf.reshape(tf.nn.conv2d(image, floats(3, 3, 2, 2), 1, "VALID"), [tf.shape(image)[0], -1])
        names = [tf.add(features, tf.cast(label, tf.float32)[:, None], "y").name, label.name]
        with v1.Session() as session:
            session.run([op for op in graph.get_operations() if op.type == "MakeIterator"])
            batches = [dict(zip(names, session.run(names), strict=True)) for _ in range(steps)]
    return saved(graph.as_graph_def(), folder), batches


@pytest.mark.parametrize("make_iterator", [v1.data.make_one_shot_iterator, v1.data.make_initializable_iterator])
def test_a_pipeline_feeds_the_queue_a_new_batch_in_each_step(make_iterator, tmp_path):
    path, batches = piped(tmp_path, make_iterator, 4)
    with pytest.raises(InputError, match=r"(?s)IteratorGetNext.*--allow-tensorflow"):
        npulab.run(path)
    assert list(npulab.run(path, allow_tensorflow=True).outputs) == ["y"]
    npulab.compile(path, outputs=list(batches[0]), allow_tensorflow=True).save(file := tmp_path / "model.npum")
    with pytest.raises(InputError, match="only TensorFlow can run the input pipeline"):
        npulab.run(file)
    run = assert_matches(file, None, batches[2], steps=3, allow_tensorflow=True)
    assert [each for each in run.tasks["log_id"].to_pylist() if each and each >= 20_000] == [20_000, 20_001] * 3
    npulab.run(file, steps=9, timing_only=True)
    with pytest.raises(InputError, match=r"has shape \[1, 5, 5, 2\]"):
        npulab.run(file, steps=4, allow_tensorflow=True)
    assert_matches(
        path,
        None,
        batches[1],
        steps=2,
        input_shapes="next:-1,5,5,2;next:1:-1",
        dynamic_batch_size="4,8",
        allow_tensorflow=True,
    )
    shapes = "next:-1,5,5,2;next:1:-1"
    assert_matches(path, None, batches[3], steps=4, input_shapes=shapes, allow_tensorflow=True)
    with pytest.raises(InputError, match=r"gave no batch 5.*End of sequence"):
        npulab.run(path, steps=5, input_shapes=shapes, allow_tensorflow=True)
