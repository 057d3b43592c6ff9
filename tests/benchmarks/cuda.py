"""BIM, PGD and APGD on CUDA against ART's: `python -m tests.benchmarks.cuda` runs them alone.

Both libraries get the same unoptimised model, and images on the host. The labels are the model's
predictions. Our time includes building the `Network` and evaluating the result, while ART's
excludes building its estimator. Results are compared in float32 after 8-bit quantisation.
"""

from functools import partial

import timm
import torch
import torch.nn.functional as F
import typer
from sklearn.datasets import load_sample_images

import nbsupport
from nbsupport.attacks import art
from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import compute_l2_norm, quantise_images
from nbsupport.data import load_dataset
from nbsupport.models.external import add_normalisation
from nbsupport.models.network import Network
from nbsupport.models.shipped import load_shipped_model
from nbsupport.seeding import use_seed
from tests.benchmarks.timing import format_row, time_functions

STEP_COUNTS = {"bim": 40, "pgd": 40, "apgd": 20}  # ART's APGD takes its steps on the host


def _crop_photographs(size, image_count):
    """Return random crops of scikit-learn's two photographs, which need no download."""
    photographs = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    photographs = F.avg_pool2d(photographs.permute(0, 3, 1, 2) / 255, 4 if size < 64 else 1)
    windows = photographs.unfold(2, size, 1).unfold(3, size, 1)
    photograph_count, _, height, width = windows.shape[:4]
    index, top, left = (torch.randint(n, (image_count,)) for n in (photograph_count, height, width))
    return quantise_images(windows[index, :, top, left]).contiguous()


def iterate_cases(image_count, pretrained):
    """Yield (name, model, images, eps), with an eps that some images withstand if trained."""
    with use_seed(0):
        thumbnails = _crop_photographs(32, image_count)
        photographs = _crop_photographs(224, image_count // 8)
        resnet = timm.create_model("resnet18", pretrained=pretrained)
    fashion_images = load_dataset("fashion_sample").images[-image_count:] / 255
    yield "Fashion-MNIST", load_shipped_model("fashion_mnist"), fashion_images, 4 / 255
    yield "CIFAR-10", load_shipped_model("cifar10"), thumbnails, 1 / 255
    resnet = add_normalisation(resnet, resnet.default_cfg["mean"], resnet.default_cfg["std"])
    yield "ResNet-18" if pretrained else "ResNet-18, untrained", resnet.eval(), photographs, 2 / 255


def _run_art(name, estimator, images, labels, eps, steps, batch_size):
    from art.attacks import evasion

    options = {"eps": eps, "max_iter": steps, "batch_size": batch_size, "verbose": False}
    if name == "apgd":
        attack = evasion.AutoProjectedGradientDescent(
            estimator, eps_step=2 * eps, nb_random_init=1, loss_type="cross_entropy", **options
        )
    else:
        attack = evasion.ProjectedGradientDescent(
            estimator, eps_step=eps / 10, num_random_init=int(name == "pgd"), **options
        )
    return torch.from_numpy(attack.generate(images.numpy(), labels.numpy()))


def compare_attacks(model, images, eps):
    """Yield a row for each attack. A `float32_` column is ours without bfloat16 steps."""
    network = Network(model, images)
    uses_bfloat16, network.bfloat16_copy = network.bfloat16_copy is not None, None
    labels = network.predict(images)
    estimator = art.build_classifier(model, network.shape, network.class_count)
    batch_sizes = [max(1, len(images) // divisor) for divisor in (4, 2, 1)]

    def measure_strength(prefix, examples):
        examples = LinfBall(images, eps).project(examples)
        margins = Criterion(labels).compute_margin(network(examples))
        return {
            f"{prefix}success": 100 * float((margins > 0).float().mean()),
            f"{prefix}margin": float(margins.mean()),
            f"{prefix}l2": float(compute_l2_norm(examples - images).mean()),
        }

    for name, steps in STEP_COUNTS.items():
        run_art = partial(_run_art, name, estimator, images, labels, eps)
        if name != "pgd":  # which shares BIM's loop, and so its best batch size
            trials = (partial(run_art, 4 if name == "bim" else 1, size) for size in batch_sizes)
            durations = [seconds for _, seconds in time_functions(*trials, budget_seconds=3)]
            batch_size = batch_sizes[durations.index(min(durations))]
        attack = partial(nbsupport.attack, name, images=images, labels=labels, eps=eps, steps=steps)
        attack(model)  # cuDNN plans each shape on first use; ART's trials have done that for it
        ((result, seconds),) = time_functions(partial(attack, model), budget_seconds=1)
        (float32_result, float32_seconds), (art_images, art_seconds) = time_functions(
            partial(attack, network), partial(run_art, steps, batch_size), budget_seconds=2
        )
        yield {
            "attack": name,
            "images": len(images),
            "bfloat16": uses_bfloat16,
            "speed_up": art_seconds / seconds,
            "seconds": seconds,
            "float32_seconds": float32_seconds,
            "art_seconds": art_seconds,
            "art_batch": batch_size,
            **measure_strength("", result.images),
            **measure_strength("float32_", float32_result.images),
            **measure_strength("art_", art_images),
        }


def benchmark_cuda(study=None, image_count=None, pretrained=False):
    """Time the attacks on 2,048 small images, and on 256 at 224×224. No GPU gives no rows."""
    if torch.cuda.is_available():
        for name, model, images, eps in iterate_cases(2048, pretrained):
            yield from ({"network": name} | x for x in compare_attacks(model.cuda(), images, eps))


def main(pretrained: bool = typer.Option(False, help="Download ResNet-18's weights.")):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    for index, row in enumerate(benchmark_cuda(pretrained=pretrained)):
        print(format_row(row, with_header=not index), flush=True)


if __name__ == "__main__":
    typer.run(main)
