"""The `validation-fit` stage."""

from dataclasses import replace
from typing import Any, override

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from auxbench.config.common import BASELINE_METHOD
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.store import FeatureSource
from auxbench.model.inference import predict_episodes
from auxbench.model.method_spec import MethodSpec
from auxbench.model.methods import FitData, Method, ValidationFittedMethod
from auxbench.model.runs.checkpoints import MethodCheckpoint
from auxbench.model.runs.training_data.fit_episodes import NO_DATA_FINGERPRINT, FitEpisodes, sample_fit_episodes
from auxbench.model.training.stages import MethodStage, StageContext
from auxbench.numerics.rng import Integers
from auxbench.runtime.plugins import wrap_plugin_errors
from auxbench.runtime.progress import log


class ValidationFitStage(MethodStage):
    """Calls `ValidationFittedMethod.fit`. With no pool or no validation episode, the initial weights are kept."""

    training_data = "fit-episodes"

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.recipe = recipe = context.preset.build_fit_recipe()
        self.memory_hint = f"Lower --recipe validation_fit.validation_episodes (now {recipe.validation_episodes:,})."
        self._episodes = sample_fit_episodes(
            context.data, context.config, context.method, recipe.queries, recipe.validation_episodes
        )
        self.data_fingerprint = self._episodes.compute_fingerprint() if self._episodes else NO_DATA_FINGERPRINT

    @override
    def list_indices(self) -> Integers:
        return self._episodes.list_indices() if self._episodes else np.arange(0)

    @override
    def train_method(self, method: Method, features: FeatureSource, checkpoint: MethodCheckpoint) -> dict[str, Any]:
        assert isinstance(method, ValidationFittedMethod)
        if not self._episodes:
            log.info("No validation episode has a pool to fit on, so %s will equal %s", self.title, BASELINE_METHOD)
            return {"fits": []}
        fit_data = _load_fit_data(self._episodes, features, method.baseline())
        features.device.move_module(method)
        with wrap_plugin_errors(type(method)):
            fits = list(method.fit(fit_data))
        for fit in fits:
            log.info("%s-shot: validation kept %s", fit.get("shots"), ", ".join(fit.get("kept", ())) or "nothing")
        return {"fits": fits}


def _load_fit_data(fit_episodes: FitEpisodes, features: FeatureSource, baseline: Method) -> FitData:
    def to_tensor(array: ArrayLike) -> Tensor:
        return features.device.to_device(torch.from_numpy(np.asarray(array)))

    provider = fit_episodes.related_classes
    episodes, baseline_context = (
        provider.episodes,
        replace(provider.context, method=MethodSpec("baseline", type(baseline))),
    )
    baseline_accuracies = {}
    for shots in fit_episodes.shot_counts:
        loader = EpisodeLoader(baseline_context, replace(episodes, support=episodes.support[..., :shots]))
        baseline_accuracies[shots] = to_tensor(predict_episodes(baseline, loader, features).accuracies)
    validation_indices = np.unique(episodes.list_image_indices(with_pool=False))
    return FitData(
        training=[features.get_unit_vectors(image_indices) for image_indices in fit_episodes.training_indices],
        pool=features.get_unit_vectors(fit_episodes.pool_indices),
        validation=features.get_unit_vectors(validation_indices),
        support=to_tensor(np.searchsorted(validation_indices, episodes.support)),
        queries=to_tensor(np.searchsorted(validation_indices, episodes.queries)),
        related_classes=provider.compute_features(features),
        baselines=baseline_accuracies,
    )


STAGE = ValidationFitStage
