"""`blend` with the class names, weighted by their agreement with the support, on a CLIP or SigLIP backbone (ours)."""

from auxbench.model.methods.blend import Blend


class BlendText(Blend):
    """`Blend` that also scores queries against the text embeddings of the class names."""

    supports_variable_shots = True
    needs_text_tower = True
    inputs = ("text",)


METHOD = BlendText
