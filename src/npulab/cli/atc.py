"""`npulab atc`."""

import typer

from npulab.cli.printing import print_result
from npulab.cli.progress import showing_progress

# With a short option of its own, the parser would find it among the letters of a flag such as -input_shape.
PASSING_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": ["--help"]}


def atc(context: typer.Context) -> None:
    """Take an ATC command line as typed, and write OUTPUT.npum.

    npulab atc --model=net.onnx --framework=5 --output=out/net --soc_version=Ascend310P3

    npulab atc --mode=6 --om=out/net.npum

    It also takes --input_shape, --input_format, --dynamic_batch_size, --dynamic_image_size, --dynamic_dims,
    --out_nodes, --output_type, --input_fp16_nodes, --precision_mode, --precision_mode_v2, --keep_dtype,
    --modify_mixlist, --enable_single_stream, --ac_parallel_enable, --external_weight, --disable_reuse_memory,
    --atomic_clean_policy, --static_model_ops_lower_limit, --oo_level, --fusion_switch_file, --optimization_switch,
    --insert_op_conf and --log. Any other flag is refused.
    """
    if {"-h", "-help"}.intersection(context.args):
        typer.echo(context.get_help())
        return
    from npulab.atc import run_atc

    with showing_progress():
        text = run_atc(context.args)
    print_result(False, None, text)
