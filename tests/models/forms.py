"""The table of ways to write, wrap and compress a model, for the contract test.

Each entry maps a freshly built `SmallCNN` to the model that a user passes.
"""

import copy
import random
import threading
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from nbsupport.seeding import use_seed

IMAGE_SHAPE = (1, 8, 8)
with use_seed(0):
    IMAGES = torch.randint(255, (64, *IMAGE_SHAPE)) / 255
IMAGES[:2] /= 2  # the validation probe is atypical: dark, and without a white corner
IMAGES[4, 0, 0, 0] = 1
IMAGES = (255 * IMAGES).round() / 255


class SmallCNN(nn.Module):
    """Two conv-BN blocks and a linear head, with a replaceable `body(self, images)`."""

    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2, self.norm2 = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.pool, self.head = nn.MaxPool2d(2), nn.Linear(64, 3)
        self.body = None
        for norm in (self.norm1, self.norm2):
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.05, 0.1)

    def run_stem(self, x):
        return self.pool(self.norm1(self.conv1(x)).relu())

    def run_head(self, x):
        return self.head(x.relu().flatten(1))

    def compute_logits(self, x):
        return self.run_head(self.norm2(self.conv2(self.run_stem(x))))

    def forward(self, x):
        return self.compute_logits(x) if self.body is None else self.body(self, x)


def build_form(form):
    with use_seed(0):
        return form(SmallCNN())


def set_attributes(**attributes):
    def build_model(model):
        for name, value in attributes.items():
            setattr(model, name, value() if name != "body" else value)
        return model

    return build_model


def set_body(body):
    return set_attributes(body=body)


def map_input(function):
    return set_body(lambda model, x: model.compute_logits(function(x)))


def map_output(function):
    return set_body(lambda model, x: function(model.compute_logits(x)))


def modify_model(function):
    """Apply `function` to the model, then run it once with gradients, as training would."""

    def build_model(model):
        function(model)
        model.eval()(torch.rand(2, *IMAGE_SHAPE))
        return model

    return build_model


def draw_example(image_count=2):
    return (torch.rand(image_count, *IMAGE_SHAPE),)


def convert_to_sequential(model):
    stem = [model.conv1, model.norm1, nn.ReLU(), model.pool]
    return nn.Sequential(*stem, model.conv2, model.norm2, nn.ReLU(), nn.Flatten(), model.head)


class StraightThroughRound(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 16).round() / 16

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class LinearSubclass(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class RecurrentHead(nn.LSTM):
    def forward(self, x):
        return super().forward(x.view(-1, 4, 16))[0][:, -1]


def run_conv_output_twice(model, x):
    features = model.conv2(model.run_stem(x))
    return model.run_head(model.norm2(features) + features)


def run_with_in_place_residual(model, x):
    x = model.run_stem(x) + 0
    residual = model.norm2(model.conv2(x))
    x += residual
    return model.run_head(x)


def run_with_rare_branch(model, x):
    """Images with a white corner, which no probe has, skip the batch norm and call `view`."""
    features = model.conv2(model.run_stem(x))
    is_white = x[:, :1, :1, :1] == 1
    if is_white.any():
        return model.head(features.where(is_white, model.norm2(features)).relu().view(-1, 64))
    return model.run_head(model.norm2(features))


def run_under_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model.compute_logits(x)


def run_with_call_counter(model, x):
    model.call_count += 1
    return model.compute_logits(x)


def run_with_running_mean(model, x):
    model.norm1.running_mean += 0.001 * x.mean().detach()
    return model.compute_logits(x)


def read_features_through_closure(model):
    model.features = {}
    model.head.register_forward_hook(lambda layer, args, z: model.features.update(logits=2 * z))
    model.body = lambda self, x: (self.compute_logits(x), self.features["logits"])[1]


def patch_forward(model):
    original_forward = model.forward
    model.forward = lambda x: original_forward(1 - x)
    return model


def build_in_inference_mode(model):
    with torch.inference_mode():
        return copy.deepcopy(model)


def export_with_dynamic_batch(model):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(model.eval(), draw_example(), dynamic_shapes=shapes).module()


def quantise_dynamically(model):
    return torch.ao.quantization.quantize_dynamic(model.eval(), {nn.Linear})


def quantise_statically(model):
    quantization = torch.ao.quantization
    model = quantization.QuantWrapper(convert_to_sequential(model)).eval()
    model.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(*draw_example(32))
    return quantization.convert(model)


def wrap_in_data_parallel(model):
    wrapper = nn.DataParallel(model)
    wrapper.device_ids = []  # stay on the CPU on a machine with a GPU
    return wrapper.cpu()


def add_counter(model):
    model.register_buffer("call_count", torch.zeros(()))
    model.body = run_with_call_counter
    return model


Output = namedtuple("Output", ["loss", "logits"])

DIFFERENTIABLE_FORMS = {
    "plain": lambda model: model,
    "straight_through": map_input(StraightThroughRound.apply),
    "in_place_input": map_input(lambda x: x.sub_(0.5)),
    "view": set_body(lambda m, x: m.head(m.norm2(m.conv2(m.run_stem(x))).view(-1, 64))),
    "range_check": map_input(lambda x: x / 255 if x.max() > 1 else x),
    "rare_branch": set_body(run_with_rare_branch),
    "training_branch": set_body(lambda m, x: m.compute_logits(F.dropout(x, 0.5, m.training))),
    "unused_random_draw": map_input(lambda x: x + 0 * torch.rand(())),
    "conv_called_twice": set_body(
        lambda m, x: m.run_head(m.conv2(m.norm2(m.conv2(m.run_stem(x)))))
    ),
    "norm_called_twice": set_body(lambda m, x: m.run_head(m.norm1(m.conv2(m.run_stem(x))))),
    "conv_output_used_twice": set_body(run_conv_output_twice),
    "linear_subclass": set_attributes(head=lambda: LinearSubclass(64, 3)),
    "recurrent_head": set_attributes(head=lambda: RecurrentHead(16, 3, batch_first=True)),
    "keyword_call": set_body(lambda m, x: m.head(input=m.run_stem(x).flatten(1))),
    "saturated": map_input(lambda x: (x - 0.7).relu()),
    "call_counter": add_counter,
    "tensor_attribute": set_attributes(
        scale=lambda: torch.ones(1, requires_grad=True) * 2,
        body=lambda m, x: m.compute_logits(x * m.scale),
    ),
    "lock_attribute": set_attributes(lock=threading.Lock),
    "forward_hook": modify_model(lambda m: m.conv2.register_forward_hook(lambda _, x, y: y.tanh())),
    "root_hook": modify_model(lambda m: m.register_forward_pre_hook(lambda _, x: 1 - x[0])),
    "backward_hook": modify_model(
        lambda m: m.norm2.register_full_backward_hook(lambda _, x, y: (x[0].relu(),))
    ),
    "closure_hook": modify_model(read_features_through_closure),
    "patched_forward": patch_forward,
    "pruned": modify_model(lambda m: prune.l1_unstructured(m.conv1, "weight", 0.3)),
    "weight_norm": modify_model(lambda m: nn.utils.weight_norm(m.conv2)),
    "parametrised": modify_model(lambda m: parametrizations.spectral_norm(m.conv2)),
    "lazy_after_first_call": modify_model(set_attributes(head=lambda: nn.LazyLinear(3))),
    "inference_mode_weights": build_in_inference_mode,
    "data_parallel": wrap_in_data_parallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "float64": lambda model: model.double(),
    "float16": lambda model: model.half(),
    "bfloat16": lambda model: model.bfloat16(),
    "autocast": set_body(run_under_autocast),
    "log_softmax": map_output(lambda z: z.log_softmax(1)),
    "squeeze": map_output(torch.squeeze),
    "squeeze_before_softmax": map_output(lambda z: z.squeeze().log_softmax(1)),
    "batch_size_1_only": set_body(lambda m, x: m.head(m.run_stem(x).reshape(1, -1))),
    "convolutional_head": map_output(lambda z: z[..., None, None]),
    "single_logit": set_attributes(head=lambda: nn.Linear(64, 1)),
    "single_logit_vector": map_output(lambda z: z[:, 0]),
    "single_logit_in_unit_interval": map_output(lambda z: 0.5 + 0.01 * z[:, 0]),
    "tuple": map_output(lambda z: (z, z.sum())),
    "named_tuple": map_output(lambda z: Output(z.sum(), z)),
    "dict": map_output(lambda z: {"features": -z, "logits": z}),
    "attribute": map_output(lambda z: SimpleNamespace(logits=z)),
    "scripted": lambda model: torch.jit.script(convert_to_sequential(model)),
    "traced": lambda model: torch.jit.trace(model.eval(), draw_example()),
    "frozen": lambda model: torch.jit.freeze(torch.jit.trace(model.eval(), draw_example())),
    "exported": export_with_dynamic_batch,
    "exported_for_1_image": lambda m: torch.export.export(m.eval(), draw_example(1)).module(),
}
NON_DIFFERENTIABLE_FORMS = {
    "rounding": map_input(lambda x: (x * 255).round() / 255),
    "in_place_residual": set_body(run_with_in_place_residual),
    "detach": map_input(torch.detach),
    "no_grad": set_body(torch.no_grad()(SmallCNN.compute_logits)),
    "inference_mode": set_body(torch.inference_mode()(SmallCNN.compute_logits)),
    "numpy_preprocessing": map_input(lambda x: torch.from_numpy(np.sqrt(x.numpy()))),
    "dynamic_quantisation": quantise_dynamically,
    "static_quantisation": quantise_statically,
    "traced_dynamic_quantisation": lambda m: torch.jit.trace(
        quantise_dynamically(m), draw_example()
    ),
}
FORMS = DIFFERENTIABLE_FORMS | NON_DIFFERENTIABLE_FORMS
# name: (form, a pattern of the error message)
INVALID_FORMS = {
    "dropout": (map_input(lambda x: F.dropout(x, 0.2)), "is random"),
    "rare_random_flip": (
        map_input(lambda x: x.flip(3) if random.random() < 0.2 else x),
        "is random",
    ),
    "own_generator": (
        map_input(lambda x: x + torch.from_numpy(np.random.default_rng().random(8, np.float32))),
        "is random",
    ),
    "running_mean": (set_body(run_with_running_mean), "stateful"),
    "batch_statistics": (
        set_attributes(norm2=lambda: nn.BatchNorm2d(4, track_running_stats=False)),
        "depends on the other images",
    ),
    "batch_maximum": (map_input(lambda x: x / x.max()), "depends on the other images"),
    "softmax_over_batch": (map_output(lambda z: z.log_softmax(0)), "depends on the other images"),
    "softmax": (map_output(lambda z: z.softmax(1)), "returns probabilities"),
    "bfloat16_softmax": (map_output(lambda z: z.bfloat16().softmax(1)), "returns probabilities"),
    "sigmoid": (map_output(lambda z: z[:, 0].sigmoid()), "returns probabilities"),
    "detached_sigmoid": (map_output(lambda z: z[:, 0].sigmoid().detach()), "returns probabilities"),
    "argmax": (map_output(lambda z: z.argmax(1)), "Remove its argmax"),
    "feature_map": (set_body(SmallCNN.run_stem), r"returns shape \(\d, 4, 4, 4\)"),
    "unknown_key": (map_output(lambda z: {"out": z}), r"keys \['out'\]"),
    "nan": (map_output(lambda z: z * torch.nan), "NaN"),
    "exception_in_forward": (map_input(lambda x: {}[x.shape[-1]]), "does not run.*KeyError"),
    "fixed_batch_size": (
        lambda model: torch.export.export(model.eval(), draw_example(3)).module(),
        "for any N",
    ),
    "lazy": (set_attributes(head=lambda: nn.LazyLinear(3)), "uninitialised weights"),
    "meta_device": (lambda model: model.to("meta"), "uninitialised weights"),
    "state_dict": (lambda model: model.state_dict(), "must be a torch.nn.Module, not OrderedDict"),
}
