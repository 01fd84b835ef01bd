"""Gaussian-process regression from the similarities between classes to their mean features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.methods import RelatedClassFeatures
from auxbench.model.methods._lbfgs import minimize_loss

MAX_KERNELS = 8
MAX_FIT_CLASSES = 256  # the marginal likelihood takes cubic time
MIN_EIGENVALUE = 0.05  # of a covariance matrix of classes, whose means have unit length
ISOTROPIC_FRACTION = 0.2  # of each covariance matrix of channels, since there are few classes to estimate it from
HYPERPRIOR_WEIGHT = 0.1  # keeps the hyperparameters finite when there are very few classes
# Logarithms of the variances of a constant, of the pool's domain shift, and of the noise of a training class and of a
# pool class; then of each kernel's amplitude and decay rate.
INITIAL_HYPERPARAMETERS = (-3.0, -3.0, -0.7, -0.7, *(-1.0, 1.0) * MAX_KERNELS)


class ClassMeanRegression(nn.Module):
    """Predicts each way's mean from its own related classes, so a masked class has no effect on the solve.

    Each similarity `s` gives a kernel `amplitude * exp(rate * (s - 1))`. The buffer names are checkpoint keys.
    """

    log_hyperparameters: Tensor  # in the order of INITIAL_HYPERPARAMETERS
    within_class_std: Tensor  # [channel]
    error_axes: Tensor  # [channel, channel]: eigenvectors of the error covariance, in units of `within_class_std`
    error_variances: Tensor  # [channel]: its eigenvalues, scaled to a mean of 1

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("log_hyperparameters", torch.tensor(INITIAL_HYPERPARAMETERS))
        self.register_buffer("within_class_std", torch.ones(channels))
        self.register_buffer("error_axes", torch.eye(channels))
        self.register_buffer("error_variances", torch.ones(channels))

    def compute_coefficients(self, related: RelatedClassFeatures) -> Tensor:
        """Return the coefficient of each related class in its way's posterior mean: [episode, way, rank]."""
        assert related.way_similarities is not None
        assert related.pair_similarities is not None
        indices, mask, hyperparameters = related.class_indices, related.mask, self.log_hyperparameters.exp()
        covariance = _compute_covariance(hyperparameters, related.pair_similarities, related.in_pool)
        covariance = covariance[indices[..., None], indices[..., None, :]]
        identity = torch.eye(mask.shape[-1], device=mask.device)
        covariance = _make_positive_definite(covariance.where(mask[..., None] & mask[..., None, :], identity))
        cross_covariance = _evaluate_kernel(hyperparameters, related.way_similarities).where(mask, 0)
        coefficients: Tensor = torch.linalg.solve_ex(covariance, cross_covariance[..., None]).result[..., 0]
        return coefficients

    def fit(self, related: RelatedClassFeatures, deviations: Tensor) -> None:
        """Maximize the marginal likelihood of the unmasked means of `related`, and estimate the error covariance.

        `deviations`, [image, channel], are the differences of images from the means of their classes.
        """
        assert related.pair_similarities is not None
        indices = related.class_indices[related.mask].unique()
        if len(indices) < 2:
            return
        indices = indices[:: -(-len(indices) // MAX_FIT_CLASSES)]
        means, in_pool = related.means[indices].double(), related.in_pool[indices]
        similarities, gram = related.pair_similarities[indices[:, None], indices].double(), means @ means.T
        initial_values = means.new_tensor(INITIAL_HYPERPARAMETERS)

        def compute_covariance(log_hyperparameters: Tensor) -> Tensor:
            hyperparameters = log_hyperparameters.clamp(max=3).exp()  # a line search must not overflow the kernel
            return _make_positive_definite(_compute_covariance(hyperparameters, similarities, in_pool))

        def compute_loss(log_hyperparameters: Tensor) -> Tensor:
            covariance = compute_covariance(log_hyperparameters)
            loss: Tensor = (covariance.inverse() * gram).sum() + covariance.logdet()
            return (loss + HYPERPRIOR_WEIGHT * (log_hyperparameters - initial_values).square().sum()) / len(means)

        log_hyperparameters = minimize_loss(compute_loss, initial_values).clamp(max=3)
        self.log_hyperparameters[:] = log_hyperparameters
        self.within_class_std[:] = _shrink_variances(deviations.square().mean(dim=0)).sqrt()
        precision = compute_covariance(log_hyperparameters).inverse()
        errors = precision @ means / precision.diagonal()[:, None] / self.within_class_std  # leave-one-out
        variances, self.error_axes[:] = torch.linalg.eigh(errors.T @ errors)
        self.error_variances[:] = _shrink_variances(variances)

    def rotate_to_axes(self, vectors: Tensor) -> Tensor:
        """Return `vectors`, [..., channel], in the basis that diagonalizes the within-class and error covariances."""
        return vectors / self.within_class_std @ self.error_axes

    def rotate_from_axes(self, coordinates: Tensor) -> Tensor:
        """Invert `rotate_to_axes`."""
        return coordinates @ self.error_axes.T * self.within_class_std


def _evaluate_kernel(hyperparameters: Tensor, similarities: Tensor) -> Tensor:
    """Return the sum of the constant and the kernels of `similarities`, [..., kernel]."""
    amplitudes, rates = hyperparameters[4:].view(-1, 2)[: similarities.shape[-1]].T
    return hyperparameters[0] + torch.sum(amplitudes * (rates * (similarities - 1)).exp(), dim=-1)


def _compute_covariance(hyperparameters: Tensor, similarities: Tensor, in_pool: Tensor) -> Tensor:
    """Return the covariance, [class, class], of the observed means of classes with `similarities`."""
    _, domain_variance, training_noise, pool_noise = hyperparameters[:4]
    noise = torch.where(in_pool, pool_noise, training_noise).diag()
    domain_covariance: Tensor = domain_variance * (in_pool[:, None] & in_pool)
    return _evaluate_kernel(hyperparameters, similarities) + domain_covariance + noise


def _make_positive_definite(covariance: Tensor) -> Tensor:
    """Add noise up to `MIN_EIGENVALUE`, because a similarity, such as a maximum over senses, need not be a kernel."""
    noise = functional.relu(MIN_EIGENVALUE - torch.linalg.eigvalsh(covariance)[..., :1, None])
    return covariance + noise * torch.eye(covariance.shape[-1], device=covariance.device)


def _shrink_variances(variances: Tensor) -> Tensor:
    return (1 - ISOTROPIC_FRACTION) * variances / variances.mean().clamp(min=1e-12) + ISOTROPIC_FRACTION
