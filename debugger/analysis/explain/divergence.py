"""Words for parameters that have run away, and for why they did."""

from eagerdbg.analysis.explain.findings import Cause
from eagerdbg.analysis.explain.histories import depends_on_gradients, gradients_pile_up
from eagerdbg.analysis.explain.runaway import Runaway
from eagerdbg.analysis.places import Place
from eagerdbg.analysis.wording import number
from eagerdbg.trace.trace import Trace


def runaway_cause(trace: Trace, runaway: Runaway, effect: str, step: int) -> Cause:
    text = (
        f"the parameters run away: from this update to step {runaway.last_update.step} the norm of {runaway.name} "
        f"grows from {number(runaway.first_norm)} to {number(runaway.last_norm)}, until {effect} in step {step}"
    )
    fix = "lower the learning rate; clipping the gradients and normalising the inputs help too"
    if trace.name_of(trace.tensor(runaway.update.outputs[0])) and not depends_on_gradients(trace, runaway.update):
        fix = "this update uses no gradient: if it is a moving average, its two weights have to add up to 1"
    elif gradients_pile_up(trace, runaway.last_update.index):
        text += ". The gradients are never cleared, so each update applies all the earlier ones again"
        fix = "call zero_grad() before each backward pass, or after each update"
    elif runaway.loss_plunges:
        text += ". The loss falls without bound as they grow"
        fix = "check the sign of the loss, or bound the term that falls: a lower learning rate only delays this"
    return Cause(Place.of(runaway.update).in_phase("optimizer"), "runaway-growth", text, fix)
