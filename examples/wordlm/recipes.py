"""Sizes and schedules. Small, medium and large are those of the TensorFlow PTB tutorial."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    hidden: int
    steps: int
    scale: float
    """Every weight starts uniform in ±scale."""
    epochs: int
    full_rate_epochs: int
    decay: float
    """Multiplies the learning rate at each later epoch."""
    max_norm: float = 5.0
    layers: int = 2
    batch: int = 20
    dropout: float = 0.0
    """Before, between and after the layers, with a new mask at each step."""
    variational_dropout: float = 0.0
    """Replaces `dropout`: one mask per sequence in those places, and on the recurrent state."""
    word_dropout: float = 0.0

    def learning_rate(self, epoch: int) -> float:
        """Epochs count from 1."""
        return self.decay ** max(epoch - self.full_rate_epochs, 0)


RECIPES = {
    "quick": Recipe(200, 20, 0.1, epochs=14, full_rate_epochs=6, decay=0.6, word_dropout=0.2),
    "small": Recipe(200, 20, 0.1, epochs=13, full_rate_epochs=4, decay=0.5),
    "medium": Recipe(650, 35, 0.05, epochs=39, full_rate_epochs=6, decay=0.8, dropout=0.5),
    "large": Recipe(
        1500, 35, 0.04, epochs=55, full_rate_epochs=14, decay=1 / 1.15, dropout=0.65, max_norm=10
    ),
}
