"""A published model, Silero VAD, streamed frame by frame. Its weights come from its own package."""

from importlib.metadata import distribution

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch_support import assert_same, converted

import fused_lstm.torch as flt

RATE, FRAME, CONTEXT = 16_000, 512, 64


def published(name):
    return str(distribution("silero-vad").locate_file(f"silero_vad/data/{name}"))


class Detector(nn.Module):
    """The layers are named as in the checkpoint."""

    def __init__(self):
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, 128, bias=False)
        self.conv1, self.conv2 = nn.Conv1d(129, 128, 3, 1, 1), nn.Conv1d(128, 64, 3, 2, 1)
        self.conv3, self.conv4 = nn.Conv1d(64, 64, 3, 2, 1), nn.Conv1d(64, 128, 3, 1, 1)
        self.lstm_cell = nn.LSTMCell(128, 128)
        self.final_conv = nn.Conv1d(128, 1, 1)
        self.load_state_dict(load_file(published("silero_vad_16k.safetensors")))

    def features(self, frame):
        padded = nn.functional.pad(frame[:, None], (0, CONTEXT), "reflect")
        x = torch.hypot(*self.stft_conv(padded).chunk(2, 1))
        for layer in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = layer(x).relu()
        return x.squeeze(2)

    def probability(self, h):
        return self.final_conv(h.relu()[..., None]).sigmoid().flatten()

    def forward(self, frames):
        state, found = None, []
        for frame in frames:
            state = self.lstm_cell(self.features(frame[None]), state)
            found.append(self.probability(state[0]))
        return torch.cat(found), state


@pytest.fixture(scope="module")
def frames():
    """Eight seconds in which synthetic syllables alternate with faint noise."""
    time = torch.arange(8 * RATE, dtype=torch.float64) / RATE
    pitch = 125 + 30 * (2 * torch.pi * 1.3 * time).sin()
    order = torch.arange(1, 30)[:, None]
    glide = (2 * torch.pi * 3 * time).sin()
    formants = (550 + 200 * glide, 1500 - 450 * glide, 2500)
    gains = sum(1 / (1 + ((order * pitch - centre) / 80) ** 2) for centre in formants)
    voice = (gains / order * (2 * torch.pi * order * pitch.cumsum(0) / RATE).sin()).sum(0)
    envelope = (torch.pi * 4 * time).sin().abs() * (time % 2 < 1)
    noise = torch.randn(len(time), generator=torch.Generator().manual_seed(0))
    audio = (voice * envelope + 1e-3 * noise).float()
    return nn.functional.pad(audio, (CONTEXT, 0)).unfold(0, CONTEXT + FRAME, FRAME)


@torch.inference_mode()
def test_the_converted_model_gives_the_stock_output(frames):
    stock = Detector()
    expected, actual = stock(frames), converted(stock)(frames)
    assert expected[0].min() < 0.1
    assert expected[0].max() > 0.9
    assert_same(actual[0], expected[0], rtol=0, atol=1e-5)
    assert_same(actual[1], expected[1], rtol=1e-4, atol=1e-5)


@torch.inference_mode()
def test_an_lstm_carrying_its_state_gives_the_output_of_the_published_graph(frames):
    detector, lstm = Detector(), flt.LSTM(128, 128)
    lstm.load_state_dict({f"{k}_l0": v for k, v in detector.lstm_cell.state_dict().items()})
    session = onnxruntime.InferenceSession(published("silero_vad_16k_op15.onnx"))
    state, fed = lstm.zero_state(1), torch.zeros(2, 1, 128).numpy()
    for frame in frames[:, None]:
        y, _ = lstm(detector.features(frame)[None], state, inplace=True)
        arguments = {"input": frame.numpy(), "state": fed, "sr": torch.tensor(RATE).numpy()}
        expected, fed = session.run(None, arguments)
        assert detector.probability(y[0]).item() == pytest.approx(expected.item(), abs=1e-4)
