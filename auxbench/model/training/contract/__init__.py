"""The contract that every method must satisfy, checked on random episodes."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from auxbench.errors import AuxbenchError, make_unknown_name_error
from auxbench.model.inference import compute_logits
from auxbench.model.method_spec import MethodSpec
from auxbench.model.methods import Method, ValidationFittedMethod
from auxbench.model.nn.device import Device
from auxbench.model.runs.checkpoints import serialize_weights
from auxbench.model.training.contract.episodes import CHANNELS, RandomEpisodes
from auxbench.model.training.losses import backpropagate_loss, compute_method_loss
from auxbench.runtime.registry import INPUTS, PROTOCOLS, STAGES

TOLERANCE = 1e-3  # of the range of the logits


def check_method(method: type[Method] | Path | str) -> list[str]:
    """Returns the names of the checks that `method` passed, or raises `AuxbenchError` with every failure."""
    spec = MethodSpec.resolve(str(method)) if isinstance(method, Path | str) else MethodSpec.from_class(method)
    _check_declarations(spec)
    passed = ["declarations"]
    failures: dict[str, str] = {}
    for name, check in _list_checks(spec.method_class).items():
        try:
            with Device("cpu").seed_generators("contract"):
                check(spec)
        except AuxbenchError as error:
            failures.setdefault(str(error), name)  # one fault can fail several checks with the same message
            if check is _check_logits:  # the other checks need valid logits
                break
        else:
            passed.append(name)
    if failures:
        lines = [f"- {name}: {message}" for message, name in failures.items()]
        raise AuxbenchError("\n".join([f"{spec.name} does not satisfy the method contract.", *lines]))
    return passed


def _list_checks(method_class: type[Method]) -> dict[str, Callable[[MethodSpec], None]]:
    is_trained = method_class.needs_training and not issubclass(method_class, ValidationFittedMethod)
    checks = (
        ("logits", _check_logits, True),
        ("episode-shapes", _check_episode_shapes, True),
        ("inputs-unchanged", _check_inputs_unchanged, True),
        ("repeatable", _check_repeatable, True),
        ("episode-independence", _check_episode_independence, True),
        ("way-order", _check_way_order, True),
        ("query-order", _check_query_order, True),
        ("query-independence", _check_query_independence, "inductive" in method_class.settings),
        ("empty-pool", _check_empty_pool, method_class.uses_pool),
        ("zero-shots", _check_zero_shots, method_class.supports_zero_shots),
        ("support-padding", _check_support_padding, method_class.supports_variable_shots),
        ("gradients", _check_gradients, is_trained),
        ("checkpoint", _check_checkpoint, True),
    )
    return {name: check for name, check, applies in checks if applies}


def _check_declarations(spec: MethodSpec) -> None:
    method_class = spec.method_class
    registries = {"settings": PROTOCOLS, "inputs": INPUTS, "backbone_stages": STAGES, "method_stages": STAGES}
    for attribute, registry in registries.items():
        if isinstance(names := getattr(method_class, attribute), str):
            raise AuxbenchError(f"`{attribute}` of {spec.name} must be a tuple, such as ({names!r},), not a string.")
        for name in names:
            if name not in registry.list_names():
                raise make_unknown_name_error(f"`{attribute}` entry", name, registry.list_names())
    for name, value in method_class.defaults.items():
        if not isinstance(value, int | float):
            raise AuxbenchError(f"`defaults[{name!r}]` of {spec.name} must be a number, not {value!r}.")


def _create_case(spec: MethodSpec) -> tuple[Method, RandomEpisodes]:
    return spec.create_method(CHANNELS), RandomEpisodes.sample(spec.method_class)


def _predict_logits(method: Method, episodes: RandomEpisodes, case: str = "") -> Tensor:
    try:
        with torch.no_grad():
            logits = compute_logits(method.eval(), copy.deepcopy(episodes).build_batch())
    except AuxbenchError as error:
        raise AuxbenchError(f"{case}{error}") from error
    if logits.isnan().any():
        raise AuxbenchError(f"{case}The logits contain NaN. Check for a division by zero, or a mean of nothing.")
    return logits.float()


def _require_equal(actual: Tensor, expected: Tensor, message: str) -> None:
    finite = expected[expected.isfinite()]
    tolerance = TOLERANCE * float(finite.max() - finite.min()) + 1e-6 if len(finite) else 0
    if not torch.allclose(actual, expected, rtol=1e-4, atol=tolerance):
        raise AuxbenchError(message)


def _check_logits(spec: MethodSpec) -> None:
    _predict_logits(*_create_case(spec))


def _check_episode_shapes(spec: MethodSpec) -> None:
    episodes = RandomEpisodes.sample(spec.method_class, ways=2, shots=1, map_size=1).select(episodes=slice(1))
    _predict_logits(spec.create_method(CHANNELS), episodes, "With one 2-way 1-shot episode of 1 x 1 feature maps: ")


def _check_inputs_unchanged(spec: MethodSpec) -> None:
    method, episodes = _create_case(spec)
    batch = copy.deepcopy(episodes).build_batch()
    with torch.no_grad():
        compute_logits(method.eval(), batch)
    for name, original in vars(episodes.batch).items():
        if isinstance(original, Tensor) and not torch.equal(original, getattr(batch, name)):
            raise AuxbenchError(
                f"It modifies `batch.{name}`, which other methods share. Remove the in-place operation."
            )


def _check_repeatable(spec: MethodSpec) -> None:
    method, episodes = _create_case(spec)
    message = "A second call gives other logits. In evaluation mode, use no random numbers and keep no state."
    _require_equal(_predict_logits(method, episodes), _predict_logits(method, episodes), message)


def _check_episode_independence(spec: MethodSpec) -> None:
    method, episodes = _create_case(spec)
    message = "The logits of an episode depend on the other episodes of its batch. Do not reduce over dimension 0."
    _require_equal(
        _predict_logits(method, episodes.select(episodes=slice(1, 2))), _predict_logits(method, episodes)[1:2], message
    )


def _check_way_order(spec: MethodSpec) -> None:
    (method, episodes), order = _create_case(spec), [2, 0, 3, 1]
    message = "Reordering the ways does not reorder the logits alike. Treat every way by the same rule."
    _require_equal(
        _predict_logits(method, episodes.select(ways=order)), _predict_logits(method, episodes)[..., order], message
    )


def _check_query_order(spec: MethodSpec) -> None:
    method, episodes = _create_case(spec)
    order = torch.randperm(episodes.labels.shape[1]).tolist()
    message = "Reordering the queries does not reorder the logits alike. Queries are shuffled, not sorted by way."
    if "transductive" in method.settings and "images" not in method.inputs:
        episodes = replace(episodes, is_transductive=True)
    _require_equal(
        _predict_logits(method, episodes.select(queries=order)), _predict_logits(method, episodes)[:, order], message
    )


def _check_query_independence(spec: MethodSpec) -> None:
    method, episodes = _create_case(spec)
    message = (
        "The logits of a query depend on the other queries, which the inductive setting forbids. Read "
        '`batch.unlabelled` for that, or declare `settings = ("transductive",)`.'
    )
    _require_equal(
        _predict_logits(method, episodes.select(queries=[5])), _predict_logits(method, episodes)[:, 5:6], message
    )


def _check_empty_pool(spec: MethodSpec) -> None:
    method, episodes = _create_case(spec)
    _predict_logits(method, episodes.remove_pseudo_shots(), "With no pseudo shot present: ")


def _check_zero_shots(spec: MethodSpec) -> None:
    _predict_logits(spec.create_method(CHANNELS), RandomEpisodes.sample(spec.method_class, shots=0), "With 0 shots: ")


def _check_support_padding(spec: MethodSpec) -> None:
    method, episodes = _create_case(spec)
    episode = episodes.select(episodes=slice(1))
    message = (
        "Padding in the support changes the logits. Use `batch.average_support`, or unset `supports_variable_shots`."
    )
    _require_equal(_predict_logits(method, episode.pad_support()), _predict_logits(method, episode), message)


def _check_gradients(spec: MethodSpec) -> None:
    method, episodes = _create_case(spec)
    parameters: dict[str, Tensor] = dict(method.named_parameters())
    if "end-to-end" in spec.stage_names:
        parameters |= dict(episodes.backbone.named_parameters()) if episodes.backbone else {}
        parameters |= {
            "features": episodes.batch.support.requires_grad_(),
            "queries": episodes.batch.queries.requires_grad_(),
        }
    if not parameters:
        raise AuxbenchError("It has no parameter to train. Add one, or remove `needs_training`.")
    with torch.enable_grad():
        backpropagate_loss(compute_method_loss(method.train(), episodes.build_batch(), episodes.labels))
    for name, parameter in parameters.items():
        if parameter.grad is not None and not parameter.grad.isfinite().all():
            raise AuxbenchError(f"The gradient of `{name}` is NaN or infinite. Check for a root or a logarithm of 0.")


def _check_checkpoint(spec: MethodSpec) -> None:
    (method, episodes), restored = _create_case(spec), spec.create_method(CHANNELS)
    restored.load_state_dict(safetensors.torch.load(serialize_weights(method)))
    message = (
        "A new instance with the same weights gives other logits. Make each random tensor a parameter or a buffer."
    )
    _require_equal(_predict_logits(restored, episodes), _predict_logits(method, episodes), message)
