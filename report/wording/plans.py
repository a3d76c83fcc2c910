"""What is said of a plan: that it is one, whether it fits, and what to do if not."""

from nnxprof.processing.findings.model import TooLarge
from nnxprof.processing.profile.model import Plan
from nnxprof.report.wording.units import size

_LEAST_SAVING = 0.01  # Of the memory, to be worth naming.


def predicted_for(plan: Plan) -> str:
    return f"Predicted for {plan.target}"


def fit(plan: Plan) -> str:
    amounts = f"{size(plan.needed_bytes)} of {size(plan.usable_bytes)}"
    return f"{'fits' if plan.fits else 'does not fit'}: {amounts}"


def limit(plan: Plan, backend: str) -> str:
    share = (
        f"{plan.usable_bytes / plan.memory_bytes:.0%} of each device's {size(plan.memory_bytes)}"
    )
    if backend == "tpu":
        return f"A program may use {share}. The runtime keeps the rest."
    if plan.usable_bytes >= 0.94 * plan.memory_bytes:
        return f"JAX takes {share}, as XLA_PYTHON_CLIENT_MEM_FRACTION was set."
    return (
        f"JAX takes {share}. `XLA_PYTHON_CLIENT_MEM_FRACTION=0.95` raises that to "
        f"{size(0.95 * plan.memory_bytes)}."
    )


def too_large_message(found: TooLarge) -> str:
    plan = found.plan
    if plan.headroom_bytes < 0:
        excess = f"It needs {size(-plan.headroom_bytes)} more than a device has for it."
    else:
        excess = "The compiler refuses it, as its code and constants take what little is left."
    kinds = sorted(plan.kinds.items(), key=lambda pair: -pair[1])[:4]
    by_kind = ", ".join(f"{kind.replace('_', ' ')} {size(held)}" for kind, held in kinds if held)
    by_module = ", ".join(f"{path} {size(held)}" for path, held in found.modules if held)
    cures = {
        "`donate_argnums`": found.undonated_bytes,
        "remat": plan.kinds.get("activations", 0),
        "sharding the optimizer state": plan.unsharded_state_bytes,
    }
    savings = [
        f"{cure} would free at most {size(saved)}"
        for cure, saved in sorted(cures.items(), key=lambda pair: -pair[1])
        if saved > _LEAST_SAVING * plan.needed_bytes
    ]
    advice = f"By itself, {'; '.join(savings)}." if savings else ""
    if sum(cures.values()) < -plan.headroom_bytes or not savings:
        advice += (
            " To fit, it needs a smaller batch, a narrower dtype or sharding over more devices."
        )
    return f"{excess} By kind: {by_kind}. By module: {by_module}. {advice.strip()}"
