"""Scaling laws: the loss of N parameters on D tokens, and the N and D that make the most of 6ND operations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

# Which parameters are a law's N: "all", or those of the blocks' matrices.
Counted = Literal["all", "non-embedding"]
Span = tuple[float, float]
FLOPS_PER_PARAMETER_AND_TOKEN = 6


class Constants(NamedTuple):
    """Of L = E + A/N^a + B/D^b."""

    E: float
    A: float
    B: float
    a: float
    b: float

    def loss(self, parameters: float, tokens: float) -> float:
        return self.E + self.A / parameters**self.a + self.B / tokens**self.b


@dataclass(frozen=True)
class Law:
    """The optimal runs of every law lie on a line, log D = `offset` + `slope` log N."""

    name: str
    counted: Counted
    offset: float
    slope: float
    loss: Callable[[float, float], float]
    parameter_span: Span  # of the runs that it was fitted on
    token_span: Span

    def tokens_for(self, parameters: float) -> float:
        return _exp(self.offset + self.slope * math.log(parameters))

    def parameters_for(self, tokens: float) -> float:
        return _exp((math.log(tokens) - self.offset) / self.slope)

    def optimum(self, flops: float) -> tuple[float, float]:
        """Parameters and tokens."""
        product = flops / FLOPS_PER_PARAMETER_AND_TOKEN
        parameters = _exp((math.log(product) - self.offset) / (1 + self.slope))
        return parameters, product / parameters

    def covers(self, parameters: float, tokens: float) -> bool:
        (fewest, most), (shortest, longest) = self.parameter_span, self.token_span
        return fewest <= parameters <= most and shortest <= tokens <= longest


def _exp(power: float) -> float:
    """From 1 to 1e30: a badly fitted law can ask for any number."""
    return math.exp(min(max(power, 0.0), 69.0))


def law_of(name: str, constants: Constants, counted: Counted, parameter_span: Span, token_span: Span) -> Law:
    """With ND fixed, the loss is least where a A/N^a = b B/D^b."""
    offset = math.log(constants.b * constants.B / (constants.a * constants.A)) / constants.b
    return Law(name, counted, offset, constants.a / constants.b, constants.loss, parameter_span, token_span)


_CHINCHILLA_SPANS = ((70e6, 16e9), (5e9, 500e9))
# Epoch AI's refit. It gives the 20 or so tokens a parameter that Chinchilla was trained on; the printed ones do not.
CHINCHILLA = law_of("chinchilla", Constants(1.8169, 482.01, 2085.43, 0.3478, 0.3659), "all", *_CHINCHILLA_SPANS)
HOFFMANN = law_of("hoffmann", Constants(1.69, 406.4, 410.7, 0.34, 0.28), "all", *_CHINCHILLA_SPANS)
# For choosing a size only, when the fast recipe has a time on a CPU: its sampled softmax makes embeddings nearly free.
CPU_TIME_RULE = replace(CHINCHILLA, name="cpu", counted="non-embedding", offset=math.log(12), slope=1)

_KAPLAN_SPANS = ((768, 1.5e9), (22e6, 23e9))
_N_C, _D_C, _ALPHA_N, _ALPHA_D, _DATA_SLOPE = 8.8e13, 5.4e13, 0.076, 0.095, 0.74
# N = 1.3e9 C^0.73, with C in petaflop-days at a very small batch: half of what a run at the critical batch takes.
_KAPLAN_PARAMETERS, _KAPLAN_FLOPS, _KAPLAN_POWER = 1.3e9, 2 * 8.64e19, 0.73


def _kaplan_loss(parameters: float, tokens: float) -> float:
    return float(((_N_C / parameters) ** (_ALPHA_N / _ALPHA_D) + _D_C / tokens) ** _ALPHA_D)


def _kaplan(name: str, parameters: float, tokens: float, slope: float) -> Law:
    offset = math.log(tokens) - slope * math.log(parameters)
    return Law(name, "non-embedding", offset, slope, _kaplan_loss, *_KAPLAN_SPANS)


KAPLAN = _kaplan("kaplan", _N_C, _D_C, _DATA_SLOPE)
KAPLAN_COMPUTE = _kaplan(
    "kaplan-compute",
    _KAPLAN_PARAMETERS,
    _KAPLAN_FLOPS / FLOPS_PER_PARAMETER_AND_TOKEN / _KAPLAN_PARAMETERS,
    1 / _KAPLAN_POWER - 1,
)
PUBLISHED = {law.name: law for law in (CHINCHILLA, HOFFMANN, KAPLAN, KAPLAN_COMPUTE)}
