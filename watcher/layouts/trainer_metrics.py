"""The metrics in a Trainer's trainer_state.json."""

import os
from typing import Any

from runstow.store.repository import Metrics, metrics
from runstow.watcher.layouts import saves

# These say how fast the machine was, and nothing of the weights.
_TIMINGS = ("_runtime", "_per_second", "_preparation_time", "_compilation_time")


def read(path: str) -> Metrics:
    state = saves.read_object(path) or {}
    step = state.get("global_step")
    history = state.get("log_history")
    rows = [row for row in history if isinstance(row, dict)] if isinstance(history, list) else []
    numbers = _latest_evaluation(rows, step)
    for row in rows:
        if row.get("step") == step and "loss" in row:
            numbers["loss"] = row["loss"]
    numbers["epoch"] = state.get("epoch")
    best = state.get("best_model_checkpoint")
    best_name = os.path.basename(best.rstrip("/")) if isinstance(best, str) else ""
    return Metrics(metrics.numbers_among(numbers), best_name)


def _latest_evaluation(rows: list[dict[str, Any]], step: Any) -> dict[str, Any]:
    """One from an earlier step was measured on other weights, and so gets other keys."""
    evaluations = [row for row in rows if _results_in(row)]
    if not evaluations:
        return {}
    evaluated_step = evaluations[-1].get("step")
    results: dict[str, Any] = {}
    for row in evaluations:  # Each evaluation set has a row of its own.
        if row.get("step") == evaluated_step:
            results |= _results_in(row)
    # Losses come first, so that a score for each of many classes can't crowd them out.
    results = dict(sorted(results.items(), key=lambda item: not item[0].endswith("_loss")))
    if evaluated_step == step:
        return results
    earlier = {f"earlier_{key}": value for key, value in results.items()}
    return {"earlier_eval_step": evaluated_step, **earlier}


def _results_in(row: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in row.items()
        if key.startswith("eval_") and not key.endswith(_TIMINGS)
    }
