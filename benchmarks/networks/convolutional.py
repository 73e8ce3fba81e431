"""ImageNet classifiers, with the layers that their papers and torchvision give them."""

CLASSES = 1000


def pooled_head(net, x):
    return net.dense(net.op("Flatten", net.op("GlobalAveragePool", x)), CLASSES)


def dense_head(net, x, side):
    x = net.op("Flatten", x, width=x.width * side * side)
    for _ in range(2):
        x = net.op("Relu", net.dense(x, 4096))
    return net.dense(x, CLASSES)


def alexnet(net, x):
    x = net.pool(net.conv(x, 64, 11, 4, pad=2), 3, 2)
    x = net.pool(net.conv(x, 192, 5), 3, 2)
    for filters in (384, 256, 256):
        x = net.conv(x, filters, 3)
    return dense_head(net, net.pool(x, 3, 2), 6)


def vgg16(net, x):
    for filters, layers in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(layers):
            x = net.conv(x, filters, 3)
        x = net.pool(x, 2, 2)
    return dense_head(net, x, 7)


def resnet(net, x, depths, bottleneck=64, groups=1):
    """`bottleneck` is the inner width of the first stage's blocks, or None for blocks of two 3x3 layers."""
    x = net.pool(net.conv(x, 64, 7, 2), 3, 2, 1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if bottleneck:
                inner = bottleneck << stage
                y = net.conv(net.conv(net.conv(x, inner), inner, 3, stride, groups=groups), 256 << stage, relu=False)
            else:
                y = net.conv(net.conv(x, 64 << stage, 3, stride), 64 << stage, 3, relu=False)
            shortcut = x if x.width == y.width else net.conv(x, y.width, 1, stride, relu=False)
            x = net.op("Relu", net.op("Add", y, shortcut))
    return pooled_head(net, x)


def densenet121(net, x):
    def activated(x):
        return net.op("Relu", net.batch_norm(x))

    x = net.pool(net.conv(x, 64, 7, 2), 3, 2, 1)
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            x = net.pool(net.conv(activated(x), x.width // 2, relu=False, bias=False), 2, 2, kind="AveragePool")
        features = [x]
        for _ in range(depth):
            features.append(net.conv(net.conv(activated(x), 128), 32, 3, relu=False, bias=False))
            x = net.concat(*features)
    return pooled_head(net, activated(x))


INCEPTIONS = (
    [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
    [
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ],
    [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
)


def googlenet(net, x):
    """torchvision's has 3x3 filters where the paper has 5x5."""
    x = net.conv(net.conv(net.pool(net.conv(x, 64, 7, 2), 3, 2, ceil=True), 64), 192, 3)
    for side, blocks in zip((3, 3, 2), INCEPTIONS, strict=True):
        x = net.pool(x, side, 2, ceil=True)
        for direct, first_narrow, first, second_narrow, second, pooled in blocks:
            x = net.concat(
                net.conv(x, direct),
                net.conv(net.conv(x, first_narrow), first, 3),
                net.conv(net.conv(x, second_narrow), second, 3),
                net.conv(net.pool(x, 3, 1, 1), pooled),
            )
    return pooled_head(net, x)


def squeezenet1_1(net, x):
    x = net.conv(x, 64, 3, 2, pad=0)
    for squeezes in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = net.pool(x, 3, 2, ceil=True)
        for filters in squeezes:
            x = net.conv(x, filters)
            x = net.concat(net.conv(x, 4 * filters), net.conv(x, 4 * filters, 3))
    return net.op("Flatten", net.op("GlobalAveragePool", net.conv(x, CLASSES)))


def mobilenet_v1(net, x):
    x = net.conv(x, 32, 3, 2)
    for filters in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if filters > max(x.width, 64) else 1
        x = net.conv(net.conv(x, x.width, 3, stride, groups=x.width), filters)
    return pooled_head(net, x)


def mobilenet_v2(net, x):
    def clipped(x, *shape, groups=1):
        return net.op("Clip", net.conv(x, *shape, groups=groups, relu=False), net.scalar(0), net.scalar(6))

    x = clipped(x, 32, 3, 2)
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for stage, (filters, depth, stride) in enumerate(stages):
        for block in range(depth):
            y = clipped(x, 6 * x.width) if stage else x
            y = net.conv(clipped(y, y.width, 3, 1 if block else stride, groups=y.width), filters, relu=False)
            x = net.op("Add", x, y) if block else y
    return pooled_head(net, clipped(x, 1280))


def shufflenet_v2(net, x):
    """At a width of 1.0."""

    def separable(x, filters, stride):
        return net.conv(net.conv(x, x.width, 3, stride, groups=x.width, relu=False), filters)

    x = net.pool(net.conv(x, 24, 3, 2), 3, 2, 1)
    for half, depth, side in ((58, 4, 28), (116, 8, 14), (232, 4, 7)):
        for block in range(depth):
            if block:
                left, right = net.slice(x, 1, 0, half, half), net.slice(x, 1, half, 2 * half, half)
            else:
                left, right = separable(x, half, 2), x
            x = net.concat(left, separable(net.conv(right, half), half, 1 if block else 2))
            shuffled = net.op("Transpose", net.reshape(x, 0, 2, half, side, side), perm=[0, 2, 1, 3, 4])
            x = net.reshape(shuffled, 0, 2 * half, side, side)
    return pooled_head(net, net.conv(x, 1024))
