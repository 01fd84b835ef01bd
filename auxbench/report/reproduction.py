"""Plain-text output of `reproduce`."""

from auxbench.report.results import format_accuracy
from auxbench.report.tables import JsonObject, escape_unprintable, format_table

_FINGERPRINT_MEANINGS = {
    "benchmark": "the classes, the pool or the build options",
    "neighbours": "the ranking of the pool",
    "episodes": "the support and query images",
    "unlabelled": "the unlabelled images",
    "pseudo_shots": "the pseudo shots",
    "relatives": "the related classes",
    "embedding": "the backbone's weights, or the features",
    "checkpoint": "the method's weights",
    "code": "the code of auxbench, or of a custom method",
    "backbone_code": "the custom backbone's file",
    "objective_code": "the custom objective's file",
    "predictions": "the supplied predictions",
    "source_benchmark": "the benchmark that was trained on",
}
_VERDICTS = {
    "identical": "Identical: every episode has the recorded accuracy.",
    "consistent": "Consistent: the episodes are the same, and the accuracy is within the recorded interval.",
    "different": "Not reproduced: the accuracy is outside the recorded interval.",
}


def format_reproduction(comparison: JsonObject) -> str:
    """Formats the `comparison` that `reproduce` returns."""
    rows = [
        {
            "result": name,
            "accuracy": format_accuracy(result["accuracy"], result["ci95"]),
            "version": result["version"],
            "device": f"{result['device']} ({result['precision']})",
        }
        for name in ("recorded", "reproduced")
        for result in [comparison[name]]
    ]
    heading = "{dataset}, {method}, level {level}, {shots}-shot: {episodes:,} episodes".format_map(comparison)
    lines = [escape_unprintable(heading), format_table(rows)]
    if changes := comparison["changed_fingerprints"]:
        rows = [
            {
                "fingerprint": name,
                "covers": _FINGERPRINT_MEANINGS.get(name, "an input of the method"),
                "recorded": old,
                "reproduced": new,
            }
            for name, (old, new) in changes.items()
        ]
        lines += ["These fingerprints differ:", format_table(rows)]
    else:
        lines.append("All fingerprints match.")
    if comparison["difference_ci95"] is None:
        return "\n".join([*lines, "Not reproduced: the episodes have other images. Check the sources."])
    if comparison["verdict"] != "identical":
        lines.append(
            f"Paired difference: {comparison['difference']:+.2f} ± {comparison['difference_ci95']:.2f} points."
        )
    return "\n".join([*lines, _VERDICTS[comparison["verdict"]]])
