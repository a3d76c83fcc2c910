"""ResNet-50 in torchvision's form, against its published figures."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import nnxprof


class Bottleneck(nnx.Module):
    def __init__(self, inputs, width, stride, rngs):
        self.reduce = normalised(inputs, width, 1, 1, rngs)
        self.spatial = normalised(width, width, 3, stride, rngs)
        self.expand = normalised(width, 4 * width, 1, 1, rngs)
        changes = stride > 1 or inputs != 4 * width
        self.shortcut = normalised(inputs, 4 * width, 1, stride, rngs) if changes else None

    def __call__(self, x):
        y = self.expand(nnx.relu(self.spatial(nnx.relu(self.reduce(x)))))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


def normalised(inputs, outputs, size, stride, rngs):
    options = {"padding": size // 2, "use_bias": False, "kernel_init": nnx.initializers.zeros}
    return nnx.Sequential(
        nnx.Conv(inputs, outputs, (size, size), stride, **options, rngs=rngs),
        nnx.BatchNorm(outputs, rngs=rngs),
    )


class ResNet50(nnx.Module):
    def __init__(self, rngs):
        self.stem = normalised(3, 64, 7, 2, rngs)
        self.blocks, inputs = nnx.List(), 64
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for number in range(count):
                stride = 2 if number == 0 and width > 64 else 1
                self.blocks.append(Bottleneck(inputs, width, stride, rngs))
                inputs = 4 * width
        self.head = nnx.Linear(inputs, 1000, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


def test_resnet_50_has_its_published_size():
    model = nnx.eval_shape(lambda: ResNet50(nnx.Rngs(0)))

    resnet = nnxprof.inspect(model, jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)).modules[
        "ResNet50"
    ]

    assert resnet.params == 25_557_032
    assert resnet.flops / 2 == pytest.approx(4.09e9, rel=0.02)
