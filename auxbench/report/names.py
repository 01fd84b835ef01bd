"""Display names of methods, data sets, backbones and kinds of outside knowledge."""

from collections.abc import Iterable

# In the order of a table's rows.
METHOD_NAMES = {
    "support-only": "Nearest mean (cosine)",
    "protonet": "Nearest mean (Euclidean)",
    "simpleshot": "SimpleShot",
    "logistic": "Logistic regression",
    "ridge": "Ridge regression",
    "lda": "Shrinkage LDA",
    "blend": "Blended head",
    "zero-shot": "Zero-shot",
    "blend-text": "Blended head with class names",
    "matching-net": "Matching Networks",
    "protonet-episodic": "ProtoNet (episodic)",
    "relation-net": "Relation Network",
    "maml": "MAML",
    "fomaml": "First-order MAML",
    "r2d2": "R2-D2",
    "meta-baseline": "Meta-Baseline",
    "feat": "FEAT",
    "soft-kmeans": "Soft k-means",
    "ms-kmeans": "Masked soft k-means",
    "bd-cspn": "BD-CSPN",
    "laplacianshot": "LaplacianShot",
    "tim": "TIM",
    "alpha-tim": "\N{GREEK SMALL LETTER ALPHA}-TIM",
    "pt-map": "PT-MAP",
    "meta-inc": "Meta-Inc",
    "s2i": "S2I",
    "basic": "Pseudo shots (basic)",
    "masking": "Pseudo shots (masking)",
    "prior": "Prior",
    "gp-prior": "Gaussian-process prior",
    "inc-prior": "Incremental prior",
}
DATASET_NAMES = {
    "mini": "miniImageNet",
    "tiered": "tieredImageNet",
    "cifar-fs": "CIFAR-FS",
    "fc100": "FC100",
    "cub": "CUB",
    "omniglot": "Omniglot",
    "cifar-sessions": "CIFAR-100",
    "mini-sessions": "miniImageNet",
    "cub-sessions": "CUB-200",
}
BACKBONE_NAMES = {
    "conv4": "Conv-4",
    "resnet-lite": "ResNet-lite",
    "resnet12": "ResNet-12",
    "resnet12-512": "ResNet-12 (512)",
    "resnet18": "ResNet-18",
    "resnet20": "ResNet-20",
}
KNOWLEDGE_NAMES = {
    "auxiliary-images": "auxiliary images",
    "text-model": "text model",
    "pretrained-image-model": "pretrained image model",
    "unknown": "unknown",
}

# Both are called ProtoNet in the literature.
_METHOD_NOTES = {
    "protonet": "applies ProtoNet's classifier to a backbone that was not trained on episodes",
    "protonet-episodic": "is trained on episodes, as in Snell et al. 2017",
}


def format_method_notes(methods: Iterable[str], display_names: dict[str, str] | None = None) -> list[str]:
    """Returns a sentence for each of `methods` that is easily mistaken for another, under its `display_names`."""
    present_methods, names = set(methods), display_names or {}
    return [
        f"{names.get(method, method)} {note}." for method, note in _METHOD_NOTES.items() if method in present_methods
    ]
