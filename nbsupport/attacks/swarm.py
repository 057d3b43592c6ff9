"""Block-based particle swarm optimisation (after Mosli et al. 2020): a gradient-free attack."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.pixels import quantise_images
from nbsupport.errors import require
from nbsupport.progress import show_progress

# (candidates, the index of each one's source image) -> (the fitness to maximise, the success mask)
Oracle = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
ACCELERATION_COEFFICIENT = 2.0  # c1 and c2: toward the personal best, and toward the global best


@dataclass(frozen=True)
class SwarmResult:
    """The outcome of `run_particle_swarm`. Each tensor has one entry for each source image."""

    images: Tensor  # the first successful candidate, or else the one with the highest fitness
    finished: Tensor  # whether the oracle reported a success
    queries: Tensor
    iterations: Tensor


def _compute_block_indices(shape: torch.Size, block_size: int) -> Tensor:
    """Return the block index of each flattened pixel value. Each channel has its own blocks."""
    channel, row, column = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    row_count, column_count = (math.ceil(length / block_size) for length in shape[1:])
    block_row = channel * row_count + row // block_size
    return (block_row * column_count + column // block_size).flatten()


def _generate_block_masks(
    shape: torch.Size, block_size: int, particle_count: int
) -> Iterator[Tensor]:
    """Yield masks (particles, values) that select one block for each particle, in random order.

    After every block has been selected, `block_size` is halved.
    """
    while True:
        block_indices = _compute_block_indices(shape, block_size)
        block_count = int(block_indices.max()) + 1
        padded_count = math.ceil(block_count / particle_count) * particle_count
        permutation = torch.randperm(padded_count) % block_count
        for selected_blocks in permutation.view(-1, particle_count):
            yield block_indices == selected_blocks[:, None]
        block_size = max(1, block_size // 2)


def _initialise_positions(
    images: Tensor, ball: LinfBall, block_size: int, particle_count: int
) -> Tensor:
    """Return positions (N, particles, values), with the blocks divided among the particles.

    Each particle's blocks are set to the lower or the upper bound of `ball`, at random.
    """
    block_indices = _compute_block_indices(images.shape[1:], block_size)
    draw_shape = (len(images), 1, int(block_indices.max()) + 1)
    assigned_particles = torch.rand(draw_shape).argsort()[..., block_indices] % particle_count
    bounds = torch.where(torch.rand(draw_shape)[..., block_indices] < 0.5, ball.low, ball.high)
    is_assigned = assigned_particles == torch.arange(particle_count)[:, None]
    return torch.where(is_assigned, bounds, images.flatten(1)[:, None])


def run_particle_swarm(
    oracle: Oracle, images: Tensor, *, eps: float, block: int, queries: int, particles: int = 5
) -> SwarmResult:
    """Run one swarm for each image, as one batch from which successful images are removed.

    An iteration takes two queries a particle: a velocity update, then a block move, which sets one
    block to the farther bound of the ε-ball. A block move that lowers the fitness is reverted.

    Parameters
    ----------
    oracle : Oracle
        Returns the fitness and the success mask of a batch of candidates.
    images : Tensor
        The source images (N, C, H, W), in [0, 1].
    eps : float
        The L∞ radius, in [0, 1].
    block : int
        The initial block size, in pixels.
    queries : int
        The query budget for each image.
    particles : int
        The particle count of each swarm.

    Returns
    -------
    SwarmResult

    Raises
    ------
    InputError
        If `queries` is less than `particles`, or `eps` is outside [0, 1].
    """
    require(
        queries >= particles, f"queries must be at least particles = {particles}, not {queries}."
    )
    # The swarm's state stays on the CPU, so that one seed gives one search on every device.
    device, images = images.device, images.cpu()
    image_count, shape = len(images), images.shape[1:]
    ball = LinfBall(images.flatten(1)[:, None], eps)
    low, high = ball.low, ball.high
    result = SwarmResult(
        images.clone(),
        torch.zeros(image_count, dtype=torch.bool),
        *torch.zeros(2, image_count, dtype=torch.long),
    )
    position = _initialise_positions(images, ball, block, particles)
    velocity, best_position = torch.zeros_like(position), position.clone()
    fitness = best_fitness = torch.full((image_count, particles), -torch.inf, dtype=torch.float64)
    indices = torch.arange(image_count)
    block_masks = _generate_block_masks(shape, block, particles)
    step_count = queries // particles
    for step in show_progress(range(step_count), "Swarm"):
        batch_indices = torch.arange(len(indices))
        is_velocity_step = bool(step % 2)
        if is_velocity_step:
            global_best = best_position[batch_indices, best_fitness.argmax(1), None]
            cognitive, social = ACCELERATION_COEFFICIENT * torch.rand(2, len(indices), particles, 1)
            velocity.mul_(1 - step / step_count)
            velocity.addcmul_(cognitive, best_position - position)
            velocity.addcmul_(social, global_best - position)
            velocity.clamp_(-2 * eps, 2 * eps)
            candidates = quantise_images(position + velocity).clamp_(low, high)
        elif step:
            mask = next(block_masks)
            is_high_farther = ((low + high - 2 * position) * mask).sum(2, keepdim=True) > 0
            candidates = torch.where(mask, torch.where(is_high_farther, high, low), position)
        else:
            candidates = position

        source_indices = indices.repeat_interleave(particles)
        outputs = oracle(candidates.view(-1, *shape).to(device), source_indices.to(device))
        new_fitness, is_success = (output.cpu().view(-1, particles) for output in outputs)
        is_accepted = (new_fitness >= fitness) | is_velocity_step
        position = torch.where(is_accepted[..., None], candidates, position)
        fitness = torch.where(is_accepted, new_fitness, fitness)
        is_improved = new_fitness > best_fitness
        best_position[is_improved] = candidates[is_improved]
        best_fitness = new_fitness.maximum(best_fitness)

        is_finished = is_success.any(1)
        if is_finished.any() or step == step_count - 1:
            success_fitness = new_fitness.masked_fill(~is_success, -torch.inf)
            best_success = candidates[batch_indices, success_fitness.argmax(1)]
            best_overall = best_position[batch_indices, best_fitness.argmax(1)]
            selected = torch.where(is_finished[:, None], best_success, best_overall)
            result.images[indices] = selected.view(-1, *shape)
            result.finished[indices] = is_finished
            result.queries[indices] = (step + 1) * particles
            result.iterations[indices] = (step + 1) // 2
            state = indices, low, high, position, velocity, best_position, fitness, best_fitness
            indices, low, high, position, velocity, best_position, fitness, best_fitness = (
                tensor[~is_finished] for tensor in state
            )
            if not len(indices):
                break
    return SwarmResult(*(tensor.to(device) for tensor in vars(result).values()))
