"""TensorFlow graphs written by hand, as text."""


def node(name, op, *inputs, **attributes):
    listed = "".join(f' input: "{each}"' for each in inputs)
    listed += "".join(f' attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attributes.items())
    return f'node {{ name: "{name}" op: "{op}"{listed} }}\n'


def shape(*dims):
    return " ".join(f"dim {{ size: {size} }}" for size in dims)


def placeholder(name="x", dims=(-1, 2)):
    return node(name, "Placeholder", dtype="type: DT_FLOAT", shape=f"shape {{ {shape(*dims)} }}")


def const(name, values, *dims, dtype="FLOAT"):
    return node(name, "Const", value=f"tensor {{ dtype: DT_{dtype} tensor_shape {{ {shape(*dims)} }} {values} }}")
