"""`attention_gradients`: all of attention's, which share their walks."""

from typing import ClassVar, Self

from ...core.op import Buffer, Gradient
from .attention import Attention


class AttentionGradients(Attention, name="attention_gradients"):
    """It has a result for each of attention's inputs. The slot `mixed` holds the gradient of attention's result."""

    options: ClassVar = {"moving": (None,), "result": ("all",)}

    @property
    def terms(self) -> int:
        return 5 * super().terms // 2

    @property
    def inputs(self) -> list[Buffer]:
        return [*super().inputs, self.lse._replace(name="d_lse")] if self.with_lse else super().inputs

    @property
    def walked_results(self) -> dict[str, Buffer]:
        return {each.name: each._replace(name=f"d_{each.name}") for each in (self.slots[1], *self.places)}

    @property
    def results(self) -> list[Buffer]:
        return list(self.walked_results.values())

    @property
    def has_only_walks(self) -> bool:
        return True

    @property
    def repeatable(self) -> Self:
        """Only the bias's gradient has terms that meet."""
        return self.replace(ordered=True) if self.biased else self

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {}
