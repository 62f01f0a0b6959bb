import pytest
from support.op_samples import check_samples, samples_of

NAMES = [
    *(
        "nn.functional." + name
        for name in ["rms_norm", "layer_norm", "group_norm", "instance_norm", "batch_norm"]
    ),
    *("nn.functional." + name for name in ["pdist", "pixel_shuffle", "pixel_unshuffle"]),
    *["native_layer_norm", "native_batch_norm", "softmax", "softmax.with_dtype", "log_softmax"],
    *["log_softmax.with_dtype", "cdist", "renorm", "reshape", "resize_"],
]


@pytest.mark.parametrize("name", NAMES[::3])
def test_a_spread_of_samples(name):
    samples = samples_of(name)
    check_samples(name, samples[:: -(-len(samples) // 8)])


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_every_sample(name, portable):
    check_samples(name, samples_of(name), portable=portable)
