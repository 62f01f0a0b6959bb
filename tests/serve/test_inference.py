"""Triton's client, against a real server."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

X, SHIFT = np.float32([[0, 1, 2], [3, 4, 0.1]]), np.array([5])


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as made:
        yield made


def inputs(is_binary=True, **arrays):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, is_binary
        )
        for name, x in arrays.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("counter", "1")
    assert not client.is_model_ready("missing")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("counter")
    assert metadata["inputs"][0] == {"name": "x", "datatype": "FP32", "shape": [-1, 3]}
    assert metadata["outputs"][2] == {"name": "is_large", "datatype": "BOOL", "shape": [-1, 3]}


@pytest.mark.parametrize("is_binary", [True, False])
def test_tensors_go_both_ways_and_each_request_has_fresh_state(client, is_binary):
    wanted = [triton.InferRequestedOutput(x, is_binary) for x in ("is_large", "total")]
    found = client.infer(
        "counter", inputs(is_binary, shift=SHIFT, x=X), outputs=wanted, request_id="7"
    )
    assert (found.get_response()["id"], found.as_numpy("y")) == ("7", None)
    np.testing.assert_array_equal(found.as_numpy("is_large"), X > 1)
    found = client.infer("counter", inputs(is_binary, x=X, shift=SHIFT))
    np.testing.assert_array_equal(found.as_numpy("y"), X * 2 + 5)
    assert found.as_numpy("total") == pytest.approx(X.sum())


def test_raw_texts(client, modules):
    texts, others = np.array([["Which", "Café"], ["This one", "That"]], object)
    found = client.infer("rank", inputs(text=texts, text_pair=others))
    expected = modules["rank"].classify(zip(texts, others))
    assert found.as_numpy("label").astype(str).tolist() == [list(x) for x in expected]
    np.testing.assert_allclose(found.as_numpy("score"), [[*x.values()] for x in expected], 1e-5)
    long = np.array(["a b " * 500], object)
    found = client.infer("rank", inputs(text=long), parameters={"truncation": True})
    (expected,) = modules["rank"].classify(long, truncation=True)
    np.testing.assert_allclose(found.as_numpy("score"), [[*expected.values()]], 1e-5)


@pytest.mark.parametrize(
    ("model", "arrays", "options", "message"),
    [
        ("counter", {"x": X}, {}, "'shift' is missing"),
        ("counter", {"x": X.T, "shift": SHIFT}, {}, "'x'"),
        ("counter", {"x": X.astype(np.float64), "shift": SHIFT}, {}, "must be FP32"),
        ("counter", {"xs": X}, {}, "no input 'xs'"),
        ("counter", {"x": X, "shift": SHIFT}, {"sequence_id": 3}, "sequence_id"),
        ("chat", {"x": X}, {}, "under /v1"),
        ("rank", {"image": np.array([b"a"], object)}, {}, "as 'text'"),
        ("rank", {"text": np.array(["a b " * 500], object)}, {}, "the model reads at most"),
    ],
)
def test_refusals(client, model, arrays, options, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        client.infer(model, inputs(**arrays), **options)
    assert caught.value.status() == "400"
