"""First-order MAML: training treats the gradients of the inner steps as constants (Finn et al. 2017)."""

from auxbench.model.methods.maml import Maml


class FirstOrderMaml(Maml):
    """Predicts as MAML does, and trains faster."""

    supports_variable_shots = True
    is_second_order = False


METHOD = FirstOrderMaml
