"""The trainer: a student with its loss and optimizers, one training step, and the state that a checkpoint stores."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loopclip.bank.store.reader import Bank
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.student import Student
from loopclip.distill.train.batches import Batch, TextBatch, has_static_batches
from loopclip.distill.train.cuda_graph import EAGER_CALL_COUNT, CudaGraphRunner
from loopclip.distill.train.device_table import gather_table_rows
from loopclip.distill.train.muon import compute_preconditioners
from loopclip.distill.train.objective import DistillationLoss, StudentOutputs
from loopclip.distill.train.optimizers import (
    LearningRates,
    chain_optimizers,
    compute_lr_factor,
    create_optimizers,
    set_preconditioners,
    set_relative_learning_rates,
)
from loopclip.distill.train.planner import has_compiler
from loopclip.models.config import match_layer_indices
from loopclip.models.towers import NO_INTERMEDIATES, IntermediateSpec, Tower
from loopclip.models.transformer import forward_block
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.seeding import derive_seed

MAX_LOGIT_SCALE = math.log(100)
MAX_COMPILED_GRAPHS = 64  # uneven micro-batches, patch dropout and differing blocks exceed dynamo's limit of 8
MIN_LOSS_SCALE = 2**-8  # each skipped fp16 step halves the scale, so below this every step overflows
SCALER_STATE_KEYS = ("scale", "_growth_tracker")
# Of device memory. Checking a graph takes two more copies of the weights and of the optimizer state.
MAX_CAPTURED_WEIGHT_FRACTION = 1 / 24
GRAPH_RUNNERS = {"cuda": CudaGraphRunner}  # by device type


class Trainer(nn.Module):
    """Trains one stage of a run. Call `load_initial_weights` or `load_checkpoint_state` before the first step."""

    def __init__(self, run_config: RunConfig, bank: Bank, device_context: DeviceContext) -> None:
        super().__init__()
        device = device_context.device
        self.run_config = run_config
        self.device_context = device_context
        self.step = run_config.first_step
        self.student = Student(run_config.shape, None)
        loss_seed = derive_seed(run_config.seed, "objective")
        self.objective = DistillationLoss(
            run_config.loss, run_config.shape, bank.teacher, run_config.batch_size, loss_seed
        )
        # Each term's sum since the last ledger row. It stays on the device, so that no step synchronizes.
        self.term_sums = nn.Buffer(torch.zeros(len(run_config.loss)))
        self.student.set_device_and_dtype(device, device_context.dtype)
        self.to(device)

        self.optimizers = create_optimizers(self, run_config, device_context.full_range_dtype)
        self.optimizer: Any = chain_optimizers(self.optimizers)
        self.learning_rates = LearningRates(self.optimizers, device)
        # Small gradients underflow in fp16 unless the loss is scaled up. A step whose gradients overflow is skipped.
        self.scaler = torch.amp.GradScaler(device.type, enabled=device_context.precision == "fp16")

        self.intermediates = NO_INTERMEDIATES
        if "layers" in run_config.required_inputs:
            student_depth = run_config.shape.vision.layout.depth
            layer_indices = match_layer_indices(bank.manifest.layers, bank.teacher.depth, student_depth)
            self.intermediates = IntermediateSpec(layer_indices, bank.manifest.grid)
        self.forward_block: Any = forward_block
        if run_config.settings.compile and has_compiler(device.type):
            self.forward_block = _compile_forward_block(run_config.settings.deterministic)
        runner_class = GRAPH_RUNNERS.get(device.type)
        is_capturable = self._has_static_step() and self._has_memory_for_graph()
        self.graph_runner = runner_class() if runner_class and is_capturable else None

    @property
    def warm_up_step_count(self) -> int:
        """The number of first steps that compile or capture kernels, and so take longer."""
        return EAGER_CALL_COUNT + 1 if self.graph_runner else 1

    def _has_static_step(self) -> bool:
        """Return whether every step launches the same kernels on the same shapes, without synchronizing."""
        return (
            self.device_context.distributed.world_size == 1
            and has_static_batches(self.run_config, self.device_context)
            and not self.scaler.is_enabled()
        )

    def _has_memory_for_graph(self) -> bool:
        weight_bytes = sum(parameter.nbytes for parameter in self.parameters())
        return weight_bytes <= MAX_CAPTURED_WEIGHT_FRACTION * self.device_context.get_memory_bytes()

    def load_initial_weights(self, state_dict: dict[str, Tensor], whitening_inputs: Mapping[str, Tensor]) -> None:
        """Load the student's `state_dict`, and derive the relative learning rates and preconditioners from it.

        `whitening_inputs` maps the attribute name of each tower that is preconditioned to a sample of its inputs.
        """
        self.student.load_state_dict(state_dict)
        set_relative_learning_rates(self.optimizers)
        self.learning_rates.load_peak_rates()
        for tower_name, inputs in whitening_inputs.items():
            set_preconditioners(self.optimizers, compute_preconditioners(getattr(self.student, tower_name), inputs))

    def train_step(self, batch: Batch | TextBatch) -> None:
        """Update the weights on `batch`, and advance `step`."""
        stage_step = self.step - self.run_config.first_step
        self.learning_rates.scale_rates(compute_lr_factor(stage_step, self.run_config.settings))
        if self.graph_runner:
            self.graph_runner.run(self._update_weights, batch, self._get_mutable_state)
        else:
            self._update_weights(batch)
        self.step += 1

    def release_step_memory(self) -> None:
        """Free the gradients and the CUDA graph, which holds a step's activations, for the work after the last step."""
        self.zero_grad()
        if self.graph_runner:
            self.graph_runner.release_graph()

    def _get_mutable_state(self) -> list[Tensor]:
        """Return every tensor that a step updates in place, detached."""
        tensors = list(self.state_dict().values())
        for optimizer in self.optimizers:
            for state in optimizer.state.values():
                tensors += [tensor for key, tensor in state.items() if key != "whitening"]
        return tensors

    def _update_weights(self, batch: Batch | TextBatch) -> None:
        self.zero_grad()
        with self.device_context.use_tensor_float32():
            term_values = self.compute_gradients(gather_table_rows(batch))
        # The scaler skips a step whose forward pass overflows fp16, so that step must not count as divergence.
        self.term_sums.add_(term_values.nan_to_num(0, 0, 0) if self.scaler.is_enabled() else term_values)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        with torch.no_grad():
            self.student.logit_scale.clamp_(0, MAX_LOGIT_SCALE)

    def compute_gradients(self, batch: Batch | TextBatch) -> Tensor:
        """Accumulate `batch`'s gradients, all-reduce them over the ranks, and return each loss term's value."""
        # Only training is compiled: its shapes are fixed, and scores then never depend on the compiler.
        is_static = has_static_batches(self.run_config, self.device_context)
        compiled_towers = self.student.towers if is_static else [self.student.visual]
        for tower in compiled_towers:
            tower.stack.forward_block = self.forward_block
        try:
            terms = self._compute_terms(batch)
            loss = torch.stack([self.run_config.loss[name] * value for name, value in terms.items()]).sum()
            self.scaler.scale(loss).backward()
        finally:
            for tower in compiled_towers:
                tower.stack.forward_block = forward_block
        # Each rank computed the whole loss, so only the modules before the all-gather have partial gradients.
        local_modules = nn.ModuleList([*self.student.towers, self.objective.layer_projection])
        gradients = [parameter.grad for parameter in local_modules.parameters() if parameter.grad is not None]
        self.device_context.distributed.all_reduce_sum(gradients)
        return torch.stack(list(terms.values())).detach()

    def _compute_terms(self, batch: Batch | TextBatch) -> dict[str, Tensor]:
        if isinstance(batch, TextBatch):
            return self.objective.compute_text_terms(self._encode_texts(batch.tokens), batch)
        distributed = self.device_context.distributed
        batch_size = len(batch.pooled)
        images = batch.crop_batch.to_model_input(self.run_config.shape.vision.preprocess, self.device_context.device)
        embeddings, layers = self._forward_tower(self.student.visual, images, self.intermediates, batch.keep_indices)
        layer_errors = None
        if layers is not None:
            layer_errors = distributed.all_gather_rows(self.objective.compute_layer_errors(layers, batch), batch_size)
        caption_tokens = batch.captions.tokens if batch.captions else None
        outputs = StudentOutputs(
            images=distributed.all_gather_rows(embeddings, batch_size),
            layer_errors=layer_errors,
            texts=None if caption_tokens is None else self._encode_texts(caption_tokens),
            unpaired_texts=self._encode_texts(batch.texts.tokens) if batch.texts else None,
        )
        return self.objective(outputs, batch, self.student.logit_scale)

    def _encode_texts(self, tokens: Tensor) -> Tensor:
        """Encode this rank's slice of `tokens`, and gather the embeddings of all ranks."""
        assert self.student.text is not None
        distributed = self.device_context.distributed
        local_tokens = tokens[distributed.get_local_slice(len(tokens))]
        # A rank with no text still runs the tower, so that all ranks have the same gradients to all-reduce.
        inputs = local_tokens if len(local_tokens) else tokens[:1]
        embeddings, _ = self._forward_tower(self.student.text, inputs, NO_INTERMEDIATES, None)
        return distributed.all_gather_rows(embeddings[: len(local_tokens)], len(tokens))

    def _forward_tower(
        self, tower: Tower, inputs: Tensor, intermediates: IntermediateSpec, keep_indices: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Run `tower` on `inputs` in micro-batches. The loss still sees the whole batch, so no negative is lost."""
        micro_batch_size = self.run_config.settings.micro_batch
        if len(inputs) <= micro_batch_size:
            return tower(inputs, intermediates, keep_indices)
        index_chunks = repeat(None) if keep_indices is None else keep_indices.split(micro_batch_size)
        # Activation checkpointing: each micro-batch's activations are recomputed in the backward pass.
        # A tower draws no random numbers, and a CUDA graph cannot read the generator's state.
        outputs = [
            checkpoint(tower, micro_batch, intermediates, indices, use_reentrant=False, preserve_rng_state=False)
            for micro_batch, indices in zip(inputs.split(micro_batch_size), index_chunks, strict=False)
        ]
        embeddings, layers = zip(*outputs, strict=True)
        return torch.cat(embeddings), torch.cat(layers) if intermediates.layer_indices else None

    def is_finite(self) -> bool:
        """Return whether the trained weights and the loss sums are finite, and the loss scale has not collapsed."""
        if self.scaler.get_scale() < MIN_LOSS_SCALE:
            return False
        frozen_prefixes = ("student.visual.",) if self.run_config.shape.frozen_vision else ()
        tensors = [tensor for name, tensor in self.state_dict().items() if not name.startswith(frozen_prefixes)]
        return bool(nn.utils.get_total_norm(tensors, math.inf).isfinite())  # a few kernels for all tensors

    def get_checkpoint_state(self) -> dict[str, Tensor]:
        """Return the weights, loss scale, peak learning rates and optimizer state, on the CPU. The keys are stored."""
        tensors = dict(self.state_dict())
        scaler_state = self.scaler.state_dict()
        if scaler_state:
            tensors |= {f"scaler/{key}": torch.tensor(scaler_state[key]) for key in SCALER_STATE_KEYS}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            peak_rates = [group["peak_lr"] for group in optimizer.param_groups]
            tensors[f"rates/{optimizer_index}"] = torch.tensor(peak_rates, dtype=torch.float64)
            for parameter_index, state in optimizer.state_dict()["state"].items():
                for key, value in state.items():
                    tensors[f"optimiser/{optimizer_index}/{parameter_index}/{key}"] = value
        return {name: tensor.cpu() for name, tensor in tensors.items()}

    def load_checkpoint_state(self, tensors: dict[str, Tensor], step: int) -> None:
        """Resume at `step` from the `tensors` of `get_checkpoint_state`. Their optimizer entries are removed."""
        optimizer_states: list[dict[int, dict[str, Tensor]]] = [defaultdict(dict) for _ in self.optimizers]
        for name in list(tensors):
            if name.startswith("optimiser/"):
                _, optimizer_index, parameter_index, key = name.split("/")
                optimizer_states[int(optimizer_index)][int(parameter_index)][key] = tensors.pop(name)
            elif name.startswith("rates/"):
                groups = self.optimizers[int(name.removeprefix("rates/"))].param_groups
                for group, peak_rate in zip(groups, tensors.pop(name).tolist(), strict=True):
                    group["peak_lr"] = peak_rate
        scaler_state = self.scaler.state_dict()
        if scaler_state:
            scaler_state |= {key: tensors.pop(f"scaler/{key}").item() for key in SCALER_STATE_KEYS}
            self.scaler.load_state_dict(scaler_state)
        self.load_state_dict(tensors)
        for optimizer, state in zip(self.optimizers, optimizer_states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
        self.learning_rates.load_peak_rates()
        self.step = step


def _compile_forward_block(deterministic: bool) -> Any:
    torch.compiler.reset()  # earlier runs of a sweep must not use up the recompile limit
    options = {"deterministic": deterministic}
    compiled = torch.compile(forward_block, dynamic=False, fullgraph=True, options=options)  # type: ignore[arg-type]
    # Patched for each call, because the setting is per thread, and CUDA recomputes micro-batches on another thread.
    return torch._dynamo.config.patch(recompile_limit=MAX_COMPILED_GRAPHS)(compiled)
