"""The signs that a run is going wrong: when to warn, and when to stop."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, median

import torch
from pydantic import BaseModel

from verl_ext.config.view import RunConfig
from verl_ext.trainer.rollout.records import EpisodeRecord
from verl_ext.trainer.rollout.store import read_fields

#: A collapse is a mean over the last steps under this share of the mean over the first ones, as in RAGEN-2.
COLLAPSE_SHARE, FIRST_STEPS, LAST_STEPS = 0.1, 10, 5
#: RAGEN-2 stops after so many steps of collapse, steps with nothing to learn, or validations with low success.
COLLAPSED_STEPS, EMPTY_STEPS, LOW_VALIDATIONS, LOW_SUCCESS = 10, 5, 5, 0.01
#: A spike is this many times the median of the steps before it.
SPIKE_FACTOR, SPIKE_STEPS = 10, 20
SEARCHLESS_STEPS = 3
#: In nats. In 16 bits single tokens of a correct run are far off, so the limit is on the mean.
MAX_GAP_FP32, MAX_MEAN_GAP_16_BITS = 1e-3, 0.1

Metrics = Mapping[str, float]


class EarlyStopping(BaseModel):
    """RAGEN-2's rules for ending a run that has collapsed, and what they need of earlier steps. Checkpoints hold it."""

    first_stds: list[float] = []
    collapsed_steps: int = 0  # each count is of those in a row
    empty_steps: int = 0
    low_validations: dict[str, int] = {}  # by metric

    def after_step(self, metrics: Mapping[str, float]) -> str | None:
        """Why training should end, if it should."""
        if (std := metrics.get("ext/reward_std")) is None:  # one rollout an instance has none
            return None
        self.empty_steps = 0 if metrics["ext/outcome_spread_fraction"] else self.empty_steps + 1
        if len(self.first_stds) < FIRST_STEPS:
            self.first_stds.append(std)
        else:
            self.collapsed_steps = self.collapsed_steps + 1 if std < COLLAPSE_SHARE * fmean(self.first_stds) else 0
        if self.empty_steps >= EMPTY_STEPS:
            return f"for {self.empty_steps} steps, no instance's rollouts have differed in their outcome"
        if self.collapsed_steps >= COLLAPSED_STEPS:
            return (
                f"for {self.collapsed_steps} steps, the rewards' standard deviation has been under "
                f"{COLLAPSE_SHARE:.0%} of its mean over the first {FIRST_STEPS}"
            )
        return None

    def after_validation(self, metrics: Mapping[str, float]) -> str | None:
        """Why training should end, if it should. One task of a mix is enough."""
        for name, value in metrics.items():
            if name.startswith("val/") and name.endswith("/success_rate"):
                self.low_validations[name] = self.low_validations.get(name, 0) + 1 if value < LOW_SUCCESS else 0
        for name, count in self.low_validations.items():
            if count >= LOW_VALIDATIONS:
                return f"{name} has been under {LOW_SUCCESS:.0%} in {count} validations in a row"
        return None


class Health(BaseModel):
    """What the warnings and monitors need of earlier steps. Checkpoints hold it."""

    first: dict[str, list[float]] = {}
    last: dict[str, list[float]] = {}
    warned: set[str] = set()
    running_std: dict[str, float] = {}  # of the collapse metric
    stopping: EarlyStopping = EarlyStopping()

    def observe(self, metrics: Metrics, config: RunConfig) -> list[str]:
        """The warnings that begin with this step. One comes again only after a step without it.

        It raises `RuntimeError` if the trainer and the sampler are not the same policy.
        """
        for name in ("reward_std", "token_entropy", "grad_norm", "searches_per_episode"):
            if math.isfinite(value := metrics.get(f"ext/{name}", math.nan)):
                self.first[name] = [*self.first.get(name, []), value][:FIRST_STEPS]
                self.last[name] = [*self.last.get(name, []), value][-SPIKE_STEPS - 1 :]
        found = dict(self._signs(metrics, config))
        # One token can be far off by chance, as where two experts tie. That does not last, or move the mean.
        is_off = "gap" in found and ("gap" in self.warned or _mean_gap(metrics) > _gap_limit(config))
        if is_off and not _chosen_cause(config):
            raise RuntimeError(f"{found['gap']} Training on this would be wrong. To allow it, raise ext.max_gap.")
        unmeasured = set() if "ext/logprob_gap_max" in metrics else self.warned & {"gap"}
        new, self.warned = [text for name, text in found.items() if name not in self.warned], set(found) | unmeasured
        return new

    def _signs(self, metrics: Metrics, config: RunConfig) -> Iterator[tuple[str, str]]:
        if fall := self._collapse("reward_std"):
            success = metrics.get("ext/success_rate")  # only tasks know it
            cause = (
                "the instances are solved. Train on harder ones"
                if success is not None and success >= 0.9
                else "an instance's rollouts now act alike. Go back to the best checkpoint, with a lower learning "
                "rate or a higher temperature"
            )
            lead = "Unless the instances are solved" if success is None else f"With {success:.0%} success"
            yield "spread", f"The reward spread has collapsed, {fall}. {lead}, {cause}."
        if fall := self._collapse("token_entropy"):
            fix = "Raise actor_rollout_ref.actor.entropy_coeff or clip_ratio_high, or lower the learning rate"
            yield "entropy", f"The entropy has collapsed, {fall}: the policy has stopped exploring. {fix}."
        if spike := self._spike(metrics.get("ext/grad_norm")):
            yield "gradient", f"{spike} Runs seldom recover: keep the last checkpoint, and lower the learning rate."
        searches = self.last.get("searches_per_episode", [])[-SEARCHLESS_STEPS:]
        if searches == [0] * SEARCHLESS_STEPS:
            malformed = metrics.get("ext/malformed_rate", 0)
            cause = (
                f"{malformed:.0%} of the replies hold no action. Use a model that follows the format, or raise "
                "ext.max_tokens"
                if malformed >= 0.5
                else "the model answers without looking. Train on questions that it cannot answer from memory"
            )
            yield "search", f"No episode of the last {SEARCHLESS_STEPS} steps searched: {cause}."
        if gap := gap_warning(metrics, config):
            yield "gap", gap

    def _collapse(self, name: str) -> str | None:
        if len(self.last.get(name, [])) < FIRST_STEPS + LAST_STEPS:
            return None
        then, now = fmean(self.first[name]), fmean(self.last[name][-LAST_STEPS:])
        return f"from {then:.3g} at the start to {now:.3g}" if now < COLLAPSE_SHARE * then else None

    def _spike(self, norm: float | None) -> str | None:
        if norm is None:
            return None
        if not math.isfinite(norm):
            return f"The gradient norm is {norm}, so verl skipped an update."
        earlier = [value for value in self.last["grad_norm"][:-1] if value > 0]
        if len(earlier) >= LAST_STEPS and norm > SPIKE_FACTOR * median(earlier):
            return f"The gradient norm has spiked to {norm:.3g}, from a median of {median(earlier):.3g}."
        return None


def _is_in_fp32(config: RunConfig) -> bool:
    return {config.compute_dtype, config.rollout.dtype} == {"float32"}


def _gap_limit(config: RunConfig) -> float:
    return config.ext.max_gap or (MAX_GAP_FP32 if _is_in_fp32(config) else MAX_MEAN_GAP_16_BITS)


def _mean_gap(metrics: Metrics) -> float:
    return max(metrics.get(f"ext/logprob_gap_mean_{part}_pop", 0.0) for part in ("before", "after"))


def _chosen_cause(config: RunConfig) -> str | None:
    """The user's setting under which sampler and trainer differ, if there is one."""
    rollout = config.rollout
    if config.ext.pop_mask == "off":
        return "ext.pop_mask=off lets tokens see what was popped"
    if rollout.name == "vllm" and (rollout.top_p < 1 or rollout.top_k > 0):
        return "vLLM reports them after top_p and top_k, which the trainer does not apply"
    return "the sampler's weights are quantized" if rollout.quantization else None


def gap_warning(metrics: Metrics, config: RunConfig) -> str | None:
    """Whether sampler and trainer differ by more than their number formats explain, and why."""
    if "ext/logprob_gap_max" not in metrics:
        return None
    in_fp32 = _is_in_fp32(config)
    before, after = (metrics.get(f"ext/logprob_gap_mean_{part}_pop", 0.0) for part in ("before", "after"))
    by_largest, limit = in_fp32 and config.ext.max_gap is None, _gap_limit(config)
    gap = metrics["ext/logprob_gap_max"] if by_largest else _mean_gap(metrics)
    if gap <= limit:
        return None
    if (chosen := _chosen_cause(config)) and (config.ext.pop_mask != "off" or after > before):
        cause = chosen
    elif after > 3 * before:
        cause = "it opens after a pop, so the mask does not serve this model. Set ext.pop_mask=replay"
    else:
        cause = "it is there before any pop, so they differ in weights or kernels. Check LoRA and the weight updates"
    kind = "largest gap" if by_largest else "mean gap"
    return (
        f"The sampler's and the trainer's log-probabilities disagree: the {kind} is {gap:.3g} nats, where "
        f"{'fp32' if in_fp32 else '16-bit arithmetic'} explains {limit:g}. The likely cause: {cause}."
    )


def staleness(records: Iterable[EpisodeRecord], version: int) -> float:
    """By how many updates the weights that sampled a token lie behind those of `version`, as a mean over tokens."""
    return version - fmean(own for record in records for own in record.weight_versions)


def measure_gap(partition_id: str, records: Mapping[str, EpisodeRecord], version: int = 0) -> dict[str, float]:
    """The `gap_metrics` of these episodes, by their keys, once verl has stored both log-probabilities.

    Tokens of weights before `version` differ by the updates since, and are left out. That may leave no metric.
    """
    stored = read_fields(partition_id, list(records), ["old_log_probs", "rollout_log_probs", "loss_mask"])
    gaps, sampled_before_pop = [], []
    for fields, record in zip(stored.values(), records.values(), strict=True):
        difference = (fields["old_log_probs"] - fields["rollout_log_probs"])[fields["loss_mask"].bool()]
        is_current = torch.tensor(record.weight_versions) >= version
        gaps.append(difference[is_current].abs())
        sampled_before_pop.append(int(is_current[: record.sampled_before_pop].sum()))
    return gap_metrics(gaps, sampled_before_pop) if any(map(len, gaps)) else {}


def gap_metrics(gaps: Sequence[torch.Tensor], sampled_before_pop: Sequence[int]) -> dict[str, float]:
    """Summarise |log p_trainer - log p_sampler|, in nats. A part with no tokens is left out.

    `gaps[e][t]` belongs to the t-th sampled token of episode e. Its first `sampled_before_pop[e]` tokens saw a context
    from which nothing had been popped, so a wrong mask shows in the rest.
    """
    before = torch.cat([gap[:count] for gap, count in zip(gaps, sampled_before_pop, strict=True)])
    after = torch.cat([gap[count:] for gap, count in zip(gaps, sampled_before_pop, strict=True)])
    every = torch.cat([before, after])
    parts = {"mean": every, "mean_before_pop": before, "mean_after_pop": after}
    means = {f"ext/logprob_gap_{name}": part.mean().item() for name, part in parts.items() if len(part)}
    return {"ext/logprob_gap_max": every.max().item(), **means}
