"""PyTorch as a second opinion."""

import torch
from torch.nn.utils import rnn


def run_pytorch(call):
    """What `tester.run` gives with `backward`, from `nn.LSTM`, for the options that it has."""
    x, weights, state, options, (dy, dstate, _) = call
    batch_first = options["batch_first"]
    x, h0, c0 = (torch.tensor(array, requires_grad=True) for array in (x, *state))
    lstm = torch.nn.LSTM(
        weights.input_size, weights.hidden_size, weights.num_layers, weights.biases > 0,
        batch_first, 0.0, weights.bidirectional, weights.proj_size, dtype=x.dtype,
    )  # fmt: skip
    lstm.load_state_dict({key: torch.tensor(array) for key, array in weights.state_dict().items()})
    if "lengths" in options:
        packed = rnn.pack_padded_sequence(x, options["lengths"], batch_first, enforce_sorted=False)
        y, (h, c) = lstm(packed, (h0, c0))
        y = rnn.pad_packed_sequence(y, batch_first)[0]
    else:
        y, (h, c) = lstm(x, (h0, c0))
    torch.autograd.backward([y, h, c], [torch.tensor(array) for array in (dy, *dstate)])

    results = {"y": y, "state.h": h, "state.c": c, "grads.x": x.grad}
    results |= {"grads.state.h": h0.grad, "grads.state.c": c0.grad}
    results |= {f"grads.{key}": parameter.grad for key, parameter in lstm.named_parameters()}
    return {name: tensor.detach().numpy() for name, tensor in results.items()}
