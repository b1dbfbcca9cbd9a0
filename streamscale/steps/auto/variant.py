"""The base of the steps that only `Auto` chooses."""

from typing import ClassVar

from streamscale.graph import Column, Copy, Node
from streamscale.steps.derive import Derive
from streamscale.steps.protocol import EachColumn, Found, Outcome, Outputs, Step


class Variant(EachColumn):
    """A variant of a public step, which only `Auto` chooses. Users see it under that step's name.

    Its own `name` is the one in saved files, and must not change.
    """

    of: ClassVar[type[Step]]

    @property
    def public_name(self) -> str:
        return self.of.name

    def __repr__(self) -> str:
        arguments = super().__repr__().partition("(")[2]
        return f"Auto's variant of {self.of.__name__}({arguments}"


class Spare(Variant):
    """Add a copy of a column, for a step that would replace it."""

    name = "spare"
    of = Derive
    keeps_inputs = True

    def __init__(self, *columns: str, ending: str) -> None:
        super().__init__(*columns)
        self.ending = ending

    def outputs(self, x: Column) -> Outputs:
        return [x, Column(x.name + self.ending, x.dtype)]

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([Node(Copy(), x, x.name + self.ending)], note="copied for another step")
