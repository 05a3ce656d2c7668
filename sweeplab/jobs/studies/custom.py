"""A job is an ordinary function. Its annotations check the grid before anything is queued."""

import random

import sweeplab


def descend(context: sweeplab.Context, lr: float, steps: int, seed: int = 0, momentum: float = 0.0) -> dict[str, float]:
    """Noisy gradient descent on x². Taking `context` is optional: it logs rows, keeps files and saves checkpoints."""
    noise, x, velocity = random.Random(seed), 1.0, 0.0
    for step in range(1, steps + 1):
        velocity = momentum * velocity + 2 * x + noise.gauss(0, 0.1)
        x -= lr * velocity
        context.log(step=step, loss=x * x)
    return {"final_loss": x * x}
