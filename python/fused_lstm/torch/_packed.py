"""Between a `PackedSequence` and a padded batch with lengths, whose padding the kernel skips."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class Padding:
    """Puts the rows in the caller's batch order, so that states need no permuting."""

    def __init__(self, packed: PackedSequence) -> None:
        sizes, device = packed.batch_sizes, packed.data.device
        present = torch.arange(int(sizes[0]), device=sizes.device) < sizes[:, None]
        self.steps, self.batch = present.shape
        step, row = present.nonzero().to(device).unbind(1)
        self.lengths = present.sum(0).to(device)
        if packed.sorted_indices is not None:
            row = packed.sorted_indices[row]
            self.lengths = self.lengths[packed.unsorted_indices]
        self._places = step * self.batch + row
        self._packed = packed

    def pad(self, data: Tensor) -> Tensor:
        """Time-major."""
        padded = data.new_zeros(self.steps * self.batch, data.shape[1])
        return padded.index_copy_(0, self._places, data).view(self.steps, self.batch, data.shape[1])

    def pack(self, padded: Tensor) -> PackedSequence:
        return PackedSequence(padded.flatten(0, 1).index_select(0, self._places), *self._packed[1:])
