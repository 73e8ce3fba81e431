import npulab


def test_serving(model, expect):
    run = npulab.run(model, timing_only=True, memory_limit="none")
    expect(run).no_violations().step_at_most("40us").memory_at_most("128KiB")
    expect(run).overlaps("user/*", "item/*").before("item/dense2", "scores")
    expect(run).matches_snapshot()


def test_training(model, expect):
    run = npulab.train(model, ranks=4, bucket_mb=0.04, steps=2, timing_only=True)
    expect(run).no_violations().overlaps("bucket 0", "*/grad*").matches_snapshot()
