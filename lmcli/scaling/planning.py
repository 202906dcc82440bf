"""From a budget to each law's optimum, and to the run that comes nearest to one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lmcli.scaling.drafts import Draft
from lmcli.scaling.laws import CHINCHILLA, CPU_TIME_RULE, FLOPS_PER_PARAMETER_AND_TOKEN, PUBLISHED, Law
from lmcli.scaling.shapes import AUTOMATIC_SHAPES, PLANNED_SHAPES, Shape, choose_shape, count_parameters
from lmcli.tasks.objectives import OBJECTIVES

Result = dict[str, Any]
_FAR = 2  # a shape that is this many times the optimum, or this many times under it


@dataclass(frozen=True)
class Planner:
    """One of `flops`, `seconds` and `tokens` is the budget."""

    draft: Draft
    flops: float | None = None
    seconds: float | None = None
    tokens: float | None = None
    speed: Callable[[Shape], float] | None = None  # tokens a second, where the machine was timed
    corpus_tokens: int | None = None
    on_cpu: bool = False

    def _rule(self, law: Law) -> Law:
        """What a run that is said to follow `law` takes its size from."""
        is_timed_on_cpu = self.seconds and self.on_cpu and self.draft.recipe == "fast"
        return CPU_TIME_RULE if law is CHINCHILLA and is_timed_on_cpu else law

    def _count(self, shape: Shape, law: Law) -> int:
        return count_parameters(self.draft.config(shape), law.counted)

    def _affordable(self, shape: Shape, law: Law) -> float:
        if self.flops:
            return max(1, self.flops / FLOPS_PER_PARAMETER_AND_TOKEN / self._count(shape, law))
        return max(1, self.seconds * self.speed(shape) if self.seconds and self.speed else self.tokens or 0)

    def _shape(self, law: Law, shapes: Sequence[Shape] = PLANNED_SHAPES, most_tokens: float | None = None) -> Shape:
        def tokens_for(shape: Shape) -> float:
            return min(self._affordable(shape, law), most_tokens or float("inf"))

        return choose_shape(law, shapes, self.draft.config, tokens_for)

    def _passes(self, tokens: float) -> Result:
        return {"passes": tokens / self.corpus_tokens} if self.corpus_tokens else {}

    def optimum(self, law: Law) -> Result:
        shape = self._shape(law)
        if self.tokens:
            parameters, tokens = law.parameters_for(self.tokens), self.tokens
        else:  # a time is worth the operations that the law's own choice of model gets through in it
            spent = FLOPS_PER_PARAMETER_AND_TOKEN * self._count(shape, law) * self._affordable(shape, law)
            parameters, tokens = law.optimum(self.flops or spent)
        tokens = max(1, tokens)
        return {
            "counted": law.counted,
            "parameters": round(parameters),
            "tokens": round(tokens),
            "flops": self.flops or FLOPS_PER_PARAMETER_AND_TOKEN * parameters * tokens,
            "tokens_per_parameter": tokens / parameters,
            "loss": law.loss(parameters, tokens),
            "in_range": law.covers(parameters, tokens),
            "size": str(shape),
            **self._passes(tokens),
        }

    @property
    def useful_passes(self) -> int:
        return OBJECTIVES[self.draft.objective].useful_passes

    def wanted_tokens(self, law: Law) -> float:
        return self._affordable(self._shape(self._rule(law)), law)

    def run(self, law: Law) -> tuple[Shape, Result]:
        """Operations or time are not spent on passes that would mostly memorise. A length that was asked for stays."""
        most = self.useful_passes * self.corpus_tokens if self.corpus_tokens and not self.tokens else None
        shape = self._shape(self._rule(law), most_tokens=most)
        affordable, config = self._affordable(shape, law), self.draft.config(shape)
        tokens = round(self.tokens or float(f"{min(affordable, most or affordable):.3g}"))
        return shape, {
            "size": str(shape),
            "parameters": count_parameters(config, "all"),
            "non_embedding_parameters": count_parameters(config, "non-embedding"),
            "tokens": tokens,
            **self._passes(tokens),
            "limited_by_corpus": most is not None and affordable > most,
            **({"estimated_seconds": round(tokens / self.speed(shape))} if self.speed else {}),
        }

    def remarks(self, law: Law) -> Iterator[str]:
        """How far to trust the run, and why `pretrain` by itself might choose another."""
        (shape, run), optimum = self.run(law), self.optimum(law)
        if not optimum["in_range"]:
            advice = "`lmcli scale sweep` measures your own" if law.name in PUBLISHED else "try it on one larger run"
            yield f"This lies outside the runs that the {law.name} law was fitted on, so it is a rough guide: {advice}."
        if self._rule(law) is not law and str(shape) != optimum["size"]:
            yield f"The command takes {shape}, since on a CPU the fast recipe does best at a size of its own."
        if law.name in PUBLISHED and self.draft.objective != "clm":
            yield f"The published laws are of left-to-right models, and {self.draft.objective} is taken to be alike."
        if shape == PLANNED_SHAPES[0] and self._count(shape, law) > _FAR * optimum["parameters"]:
            yield f"The optimum is under {shape}, the smallest shape that is planned."
        if shape == PLANNED_SHAPES[-1] and self._count(shape, law) * _FAR < optimum["parameters"]:
            yield f"The optimum is over {shape}, the largest shape that is planned."
        if self._rule(law) is law and (share := 1 - run["non_embedding_parameters"] / run["parameters"]) > 0.5:
            yield f"{share:.0%} of this model is embeddings. A smaller --vocab leaves more of the budget to its blocks."
        if run["limited_by_corpus"]:
            yield (
                f"The command stops at {self.useful_passes} passes, after which a model mostly memorises, and leaves "
                "part of the budget. `pretrain --time` would use all of it."
            )
        if shape not in AUTOMATIC_SHAPES:
            yield "`pretrain` chooses no size above large by itself. If this does not fit on one GPU, add --shard."
        elif law is not CHINCHILLA and (own := self._automatic(run)) != shape:
            yield f"With no size, `pretrain` would take {own}."

    def _automatic(self, run: Result) -> Shape:
        is_timed = self.seconds and not run["limited_by_corpus"]
        planner = self if is_timed else Planner(self.draft, tokens=run["tokens"])
        return planner._shape(planner._rule(CHINCHILLA), AUTOMATIC_SHAPES)

    def default_remark(self) -> str:
        """For a corpus with no budget."""
        longer = Planner(self.draft, tokens=self.useful_passes * (self.corpus_tokens or 1))
        return (
            f"This is for one pass, as the laws assume. With no length, `pretrain` makes up to {self.useful_passes}, "
            f"and on a GPU takes {longer._shape(CHINCHILLA, AUTOMATIC_SHAPES)} if it has the time: --epochs "
            f"{self.useful_passes} plans that."
        )
