"""A state_dict makes an exported file compute what its module does, or is refused."""

import numpy as np
import pytest

import clpool

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch's, about its own exporters


@pytest.mark.parametrize(
    ("options", "folds"), [({}, True), ({"dynamo": False}, True), ({"optimize": False}, False)], ids=str
)
def test_a_state_that_is_filtered_to_the_names_of_a_folded_file_is_refused(tmp_path, options, folds):
    module, x = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3)), torch.rand(1, 2, 4, 4)
    module.extend([torch.nn.Flatten(), torch.nn.Linear(48, 2)]).eval()
    torch.onnx.export(module, (x,), tmp_path / "net.onnx", verbose=False, **options)
    net = clpool.load(tmp_path / "net.onnx")
    module[1].running_mean += 1
    state = {name: tensor for name, tensor in module.state_dict().items() if name in net.weights}
    if folds:
        with pytest.raises(clpool.NetworkError, match="the exporter folded"):
            net.with_weights(state)
        with (
            clpool.start_server(net, devices="numpy") as server,
            clpool.BlockingClient(server.address) as client,
            pytest.raises(clpool.NetworkError, match="the exporter folded"),
        ):
            client.swap(state)
    else:
        (y,) = net.with_weights(state).reference(x.numpy()).values()
        np.testing.assert_allclose(y, module(x).detach(), atol=1e-5)
